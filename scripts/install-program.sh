#!/bin/sh
# install-program.sh PROGRAM PACKAGE USER
# Installs the package if that needs no password, and otherwise names the command to type.
set -eu
program=$1 package=$2 user=$3

has() { command -v "$1" > /dev/null; }

has "$program" && exit 0
if [ "$(uname)" != Linux ]; then
    echo "$user needs $package, on Linux. Use a Linux VM or WSL 2." >&2
    exit 2
fi

if has apt-get; then install="apt-get install -y --no-install-recommends $package"
elif has dnf; then install="dnf install -y $package"
elif has pacman; then install="pacman -S --noconfirm $package"
elif has zypper; then install="zypper install -y $package"
else
    echo "$user needs $package. Install it with your package manager, then try again." >&2
    exit 2
fi

as_root="sudo -n"
[ "$(id -u)" = 0 ] && as_root=""
if $as_root true 2> /dev/null; then
    if has apt-get; then $as_root apt-get update -qq || true; fi
    $as_root $install && exit 0
fi
echo "$user needs $package. Type this, then try again:  sudo $install" >&2
exit 2
