#!/bin/sh
# Usage: unpack_debian_packages.sh FOLDER PACKAGE...
# Unpacks the distribution's packages under FOLDER. It needs no root and changes nothing outside FOLDER.
set -eu

folder=$1
shift
mkdir -p "$folder/apt/lists/partial" "$folder/apt/downloads"
cd "$folder/apt/downloads"
rm -f ./*.deb

# The system's lists of packages may be stale or absent, and only root can refresh them.
cat >../apt.conf <<EOF
Dir::State::Lists "$folder/apt/lists";
Dir::Cache "$folder/apt";
Dir::Cache::pkgcache "pkgcache.bin";
Acquire::Languages "none";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
EOF
[ -n "$(find ../lists -name '*Packages*' -cmin -60)" ] || apt-get -c ../apt.conf -qq update

apt-get -c ../apt.conf -qq download "$@"
for archive in ./*.deb; do dpkg -x "$archive" "$folder"; done
