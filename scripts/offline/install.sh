#!/bin/sh
# Install the offline bundle that this script lies in. It writes only under PREFIX.
#   [PYTHON=python3] sh install.sh PREFIX && . PREFIX/env.sh
set -eu

fail() {
    echo "install.sh: $1" >&2
    exit 1
}

[ $# -eq 1 ] || fail "usage: [PYTHON=python3] sh install.sh PREFIX"
bundle=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
[ -f "$bundle/python-version" ] || fail "$bundle is not a finished bundle: build one with 'make offline'"

wanted=$(cat "$bundle/python-version")
found=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
[ "$found" = "$wanted" ] || fail "the bundle is for Python $wanted, and $python is $found: set PYTHON"

mkdir -p "$1"
prefix=$(cd "$1" && pwd)
case $prefix in *[:\']*) fail "PREFIX cannot contain a colon or a single quote" ;; esac
# An earlier install is replaced, so refuse a folder that holds anything else.
marker=$prefix/.einquery-offline
[ -f "$marker" ] || [ -z "$(ls -A "$prefix")" ] || fail "$prefix is not empty, and is not an earlier install"
touch "$marker"
rm -rf "$prefix/site" "$prefix/kernels" "$prefix/env.sh"
mkdir "$prefix/kernels"

# Python unpacks, because a host may lack the xz program.
"$python" -c 'import lzma, shutil, sys; shutil.copyfileobj(lzma.open(sys.argv[1]), sys.stdout.buffer)' \
    "$bundle/libcute_dsl_runtime.so.xz" >"$prefix/kernels/libcute_dsl_runtime.so" &
unpacking=$!
"$python" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --disable-pip-version-check \
    --root-user-action=ignore --target "$prefix/site" "$bundle"/wheels/*.whl
[ ! -f "$bundle/kernels.tar.xz" ] || "$python" -m tarfile --filter data --extract "$bundle/kernels.tar.xz" "$prefix/kernels"
"$python" -m compileall -qq -j 0 "$prefix/site" # pip would use one core
wait "$unpacking"

cat >"$prefix/env.sh" <<END
export PATH='$prefix/site/bin':"\$PATH"
export PYTHONPATH='$prefix/site'"\${PYTHONPATH:+:\$PYTHONPATH}"
export EINQUERY_KERNEL_DIR='$prefix/kernels'
END
. "$prefix/env.sh"
"$python" "$bundle/check.py" "$prefix/site"
echo "Installed. Run: . '$prefix/env.sh'"
