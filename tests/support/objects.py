"""A database with one object of each kind, and a script that shows whether they all still work."""

OBJECTS = """
CREATE TYPE mood AS ENUM ('up', 'down'); CREATE SEQUENCE ids; CREATE SCHEMA s; CREATE SCHEMA s.deeper;
CREATE TABLE z_parent (id INT PRIMARY KEY DEFAULT nextval('ids'), m mood, twice INT AS (2 * id));
CREATE TABLE child (id INT REFERENCES z_parent (id)); CREATE INDEX by_id ON child (id);
CREATE TABLE tree (id INT PRIMARY KEY, up INT REFERENCES tree (id));
INSERT INTO tree VALUES (1, NULL); INSERT INTO tree VALUES (2, 1);
CREATE TABLE s.deeper.t AS SELECT 'A' COLLATE nocase AS w; CREATE TABLE log (n INT);
CREATE TRIGGER noted AFTER INSERT ON child FOR EACH STATEMENT INSERT INTO log VALUES (1);
INSERT INTO z_parent (m) VALUES ('down'); INSERT INTO child VALUES (1);
CREATE MACRO plus(x) AS x + 1; CREATE VIEW w AS SELECT plus(id) FROM child; COMMENT ON TABLE log IS 'kept';
"""
CHECK = """INSERT INTO z_parent (m) VALUES ('up'); INSERT INTO child VALUES (2);
SELECT (SELECT list(twice) FROM z_parent), (SELECT count(*) FROM log), (SELECT max(COLUMNS(*)) FROM w),
    (SELECT w = 'a' FROM s.deeper.t), (SELECT count(*) FROM tree),
    (SELECT comment FROM duckdb_tables() WHERE table_name = 'log')"""
EXPECTED = [([2, 4], 2, 3, True, 2, "kept")]
