#!/bin/sh
# Installs bubblewrap if that needs no password, and otherwise names the command to type.
set -eu

has() { command -v "$1" > /dev/null; }

has bwrap && exit 0
if [ "$(uname)" != Linux ]; then
    echo "Lorimer's sandbox is bubblewrap, which needs Linux. Use a Linux VM or WSL 2." >&2
    exit 2
fi

if has apt-get; then install="apt-get install -y bubblewrap"
elif has dnf; then install="dnf install -y bubblewrap"
elif has pacman; then install="pacman -S --noconfirm bubblewrap"
elif has zypper; then install="zypper install -y bubblewrap"
else
    echo "Lorimer's sandbox needs bubblewrap. Install it with your package manager, then try again." >&2
    exit 2
fi

as_root="sudo -n"
[ "$(id -u)" = 0 ] && as_root=""
if $as_root true 2> /dev/null; then
    if has apt-get; then $as_root apt-get update -qq || true; fi
    $as_root $install && exit 0
fi
echo "Lorimer's sandbox needs bubblewrap. Type this, then try again:  sudo $install" >&2
exit 2
