#!/usr/bin/env bash
# Installs the compiler, headers and programs that a build or also the tests need, if any is missing.
# None of them is a service.
# Usage: system-packages.sh PYTHON build|tests
set -euo pipefail
python=$1

has_header() { "${CXX:-g++}" -E -x c++ -include "$1" /dev/null >/dev/null 2>&1; }

missing=()
command -v "${CXX:-g++}" >/dev/null || missing+=(g++)
has_header openssl/evp.h || missing+=(libssl-dev)
if [ "$2" = tests ]; then
  has_header gtest/gtest.h || missing+=(libgtest-dev)
  command -v ip >/dev/null || missing+=(iproute2)
fi
"$python" -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
[ -e "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
  missing+=(python3-dev)
[ ${#missing[@]} -gt 0 ] || exit 0

if ! command -v apt-get >/dev/null; then
  echo "Install this system's equivalent of: ${missing[*]}" >&2
  exit 1
fi
echo "Installing ${missing[*]}"
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
