"""CSV and TSV, as people save them.

The file is read twice, in bounded memory: once to learn each column's type from all its values, and once to convert
them. What is assumed or passed over is noted. What could be read in two ways is an error that names the option.
"""

from einquery.loaders.csv.options import CsvOptions, for_http
from einquery.loaders.csv.reader import read

__all__ = ["CsvOptions", "for_http", "read"]
