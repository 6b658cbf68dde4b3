# Shell scripts with markers source this file. Only bash can tell whose `exit` is called, so in other shells
# the markers do nothing.
_lorimer_begin() { :; }
_lorimer_end() { return "$1"; }
[ -n "${BASH_VERSION:-}" ] && ! shopt -qo posix || return 0
. /tests/.lorimer/settings.sh

_lorimer_log() { # OUTCOME NAME
  printf '%s\t%s\n' "$1" "$2" 2>/dev/null >>"$_lorimer_log_file" || true
}

_lorimer_begin() { # NAME
  _lorimer_log begun "$1"
  # A script that another one sources leaves the exits to that one.
  _lorimer_script=${_lorimer_script:-$1}
  _lorimer_own_files="${_lorimer_own_files:-}:${BASH_SOURCE[1]}:"
}

_lorimer_end() { # STATUS NAME
  [[ $_lorimer_failing = *"|$2|"* ]] && builtin exit 1
  if [ "$1" = 0 ]; then _lorimer_log passed "$2"; else _lorimer_log failed "$2"; fi
  return "$1"
}

exit() {
  local status=${1:-$?}
  if [[ $BASHPID = "$$" && $_lorimer_own_files = *":${BASH_SOURCE[1]}:"* ]]; then
    _lorimer_end "$status" "$_lorimer_script" || true
  elif [[ $BASHPID = "$$" && $status = 0 ]]; then
    _lorimer_log exited "$_lorimer_script"
  fi
  builtin exit "$status"
}
