"""What the database holds: tables, views and macros by name, their metadata, and their versions."""
