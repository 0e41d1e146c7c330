"""The einquery server. Private: programs use the client, the routes and the commands."""
