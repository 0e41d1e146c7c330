// Queries that make their own data in CTEs. They read no table and write none, so they run on any server.

export const EXAMPLES = {
  "Matrix product": `-- A join with a grouped sum is a matrix product: 17 million pairs of rows.
WITH a AS (SELECT i, k, sin(i * k / 4000) AS v FROM range(256) r(i), range(256) s(k)),
     b AS (SELECT k, j, cos(k * j / 4000) AS v FROM range(256) r(k), range(256) s(j))
SELECT i, j, SUM(a.v * b.v) AS v
FROM a JOIN b USING (k)
GROUP BY i, j ORDER BY i, j`,

  "Vector search": `-- For each of 200 probes, the 3 nearest of 2,000 vectors. The search is exact, and needs no index.
WITH items AS (SELECT item, [sin(item * sqrt(d + 2)) FOR d IN range(64)]::DOUBLE[64] AS emb FROM range(2000) r(item)),
     probes AS (SELECT probe, [cos(probe * sqrt(d + 3)) FOR d IN range(64)]::DOUBLE[64] AS emb FROM range(200) r(probe))
SELECT probe, item, distance
FROM probes, LATERAL (SELECT item, array_cosine_distance(items.emb, probes.emb) AS distance
                      FROM items ORDER BY distance LIMIT 3)
ORDER BY probe, distance`,

  "Image blur": `-- A convolution: each pixel becomes a weighted sum of the 11 by 11 around it.
WITH image AS (SELECT y, x, sign(sin(x * y / 900)) AS v FROM range(200) r(y), range(300) s(x)),
     bell AS (SELECT p, q, exp(-((p - 5) ^ 2 + (q - 5) ^ 2) / 12) AS w FROM range(11) r(p), range(11) s(q))
SELECT line, pixel, SUM(v * w) AS v
FROM range(190) r(line), range(290) s(pixel), bell, image WHERE y = line + p AND x = pixel + q
GROUP BY line, pixel ORDER BY line, pixel`,

  Correlations: `-- How ten years of readings at each of 60 stations follow those at every other.
WITH readings AS (SELECT station, day, sin(day / 58 + station / 9) + sin(day * sqrt(station + 1)) AS v
                  FROM range(60) r(station), range(3650) s(day))
SELECT a.station, b.station AS other, corr(a.v, b.v) AS r
FROM readings a JOIN readings b USING (day)
GROUP BY ALL ORDER BY ALL`,
};
