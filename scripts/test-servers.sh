#!/usr/bin/env bash
# Puts redis-server and promtool into FOLDER for the tests, unless they are on PATH. It unpacks
# Debian's packages under build/servers, so it needs no root and leaves no service on the system.
# Usage: test-servers.sh FOLDER
set -euo pipefail
bin=$(realpath "$1")
root=$(realpath --canonicalize-missing "$(dirname "$0")/../build/servers")

programs=() packages=()
command -v valkey-server >/dev/null || redis-server --version >/dev/null 2>&1 ||
  programs+=(redis-server) packages+=(redis-server redis-tools)
promtool --version >/dev/null 2>&1 || programs+=(promtool) packages+=(prometheus)
[ ${#programs[@]} -gt 0 ] || exit 0
if ! command -v apt-get >/dev/null; then
  echo "Without ${programs[*]} on PATH, the tests that need them are skipped"
  exit 0
fi

echo "Unpacking ${packages[*]} into $root"
mkdir -p "$root"/{lists,archives}/partial
apt=(apt-get -qq -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)"
  -o Dir::State::Lists="$root/lists" -o Dir::Cache="$root" -o Dir::Cache::Archives="$root/archives")
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "${packages[@]}"
for package in "$root"/archives/*.deb; do dpkg --extract "$package" "$root"; done

libraries=$root/usr/lib/$("${CXX:-g++}" -print-multiarch)
for program in "${programs[@]}"; do
  printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' "$libraries" \
    "$root/usr/bin/$program" >"$bin/$program"
  chmod +x "$bin/$program"
done
