"""The Flight port: plain Flight, Flight SQL, and the protocol of the project's own client."""

from einquery_server.api.flight.server import FlightServer

__all__ = ["FlightServer"]
