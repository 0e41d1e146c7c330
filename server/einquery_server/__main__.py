import sys

from einquery_server.cli import main

sys.exit(main())
