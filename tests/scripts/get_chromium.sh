#!/usr/bin/env bash
# Unpack Debian's Chromium, and the libraries that it lacks here, into an environment: get_chromium.sh VENV
# It needs no root and changes nothing outside VENV. Where it fails, the report's test is skipped.
set -euo pipefail

for name in chromium chromium-browser google-chrome; do
  command -v "$name" >/dev/null && exit 0
done
if ! command -v apt-get >/dev/null; then
  echo "There is no Chromium, and no apt-get to fetch it with." >&2
  exit 1
fi

venv=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
printf '#clear APT::Update;\n' >"$work/conf" # its hooks would refresh the system's caches
apt=(apt-get -qq -c "$work/conf" -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o Debug::NoLocking=1
  -o "APT::Sandbox::User=$(id -un)")
echo "Fetching Chromium for the report's test ..."
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends chromium
rm -rf "$venv/chromium"
for package in "$work"/cache/archives/*.deb; do
  dpkg-deb --extract "$package" "$venv/chromium"
done

cat >"$work/chromium" <<WRAPPER
#!/bin/sh
root=\$(dirname "\$0")/../chromium
libraries=\$root/usr/lib/$(uname -m)-linux-gnu
LD_LIBRARY_PATH=\$libraries:\$libraries/pulseaudio:\$root/lib/$(uname -m)-linux-gnu exec "\$root/usr/lib/chromium/chromium" "\$@"
WRAPPER
install "$work/chromium" "$venv/bin/chromium"

# An unpacked Chromium has no setuid sandbox, so without user namespaces it starts only for root, which turns that off.
trial=(--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update
  --disable-sync "--host-resolver-rules=MAP * ~NOTFOUND" "--user-data-dir=$work/profile")
[ "$(id -u)" != 0 ] || trial+=(--no-sandbox)
if ! timeout -k 5 120 "$venv/bin/chromium" "${trial[@]}" --dump-dom about:blank >"$work/log" 2>&1; then
  rm -r "$venv/bin/chromium" "$venv/chromium"
  echo "The fetched Chromium does not start here: $(grep -m 1 . "$work/log")" >&2
  exit 1
fi
