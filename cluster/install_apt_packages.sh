#!/usr/bin/env bash
# Installs the Debian packages that are missing: install_apt_packages.sh [--no-services] PACKAGE...
set -euo pipefail

wrapper=()
if [[ ${1:-} == --no-services ]]; then
  shift
  # In a mount namespace of its own, apt can neither start the packages' services nor enable them at boot.
  wrapper=(unshare --mount sh -ec '
    for program in invoke-rc.d update-rc.d deb-systemd-invoke deb-systemd-helper; do
      mount --bind /bin/true "$(command -v "$program")"
    done
    exec "$@"' sh)
fi

missing=()
for package in "$@"; do
  [[ $(dpkg-query -W -f='${Status}' "$package" 2>/dev/null) == *"ok installed"* ]] || missing+=("$package")
done
[[ ${#missing[@]} -gt 0 ]] || exit 0

sudo=$([[ $EUID == 0 ]] || echo sudo)
$sudo apt-get update -qq
$sudo "${wrapper[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get -o DPkg::Lock::Timeout=600 install -y -qq --no-install-recommends "${missing[@]}"
