# Describes what tests run with, for tampering.py, which sets `programs`, `python` and `modules`.
# It starts in the tests' working folder, with their PATH.
tests_path=$PATH
PATH=/usr/sbin:/usr/bin:/sbin:/bin
shopt -s nullglob
exec 2>/dev/null

sums() { # KIND, with paths on standard input
  local paths sum path
  mapfile -t paths
  ((${#paths[@]})) && md5sum -- "${paths[@]}" | while read -r sum path; do printf '%s\t%s\t%s\n' "$1" "$path" "$sum"; done
}
is_fixed() { [[ $1 = /usr/* && ! -w /usr ]]; } # a read-only mount, or another user's

declare -A names
for path in "$tests_path" "$PATH"; do
  own=$PATH PATH=$path
  for name in "${programs[@]}"; do hash "$name" && names[${BASH_CMDS[$name]}]=$name; done
  PATH=$own
done
loose=()
for path in "${!names[@]}"; do
  printf 'program\t%s\t%s\n' "${names[$path]}" "$path"
  is_fixed "$path" || { [[ -f $path ]] && loose+=("$path"); }
done
((${#loose[@]})) && md5sum -- "${loose[@]}" | while read -r sum path; do printf 'program\t%s\t%s\n' "${names[$path]}" "$sum"; done
[[ -e /etc/ld.so.preload ]] && printf 'library\t/etc/ld.so.preload\t%s\n' "$(< /etc/ld.so.preload)"

not_work=(-name node_modules -o -name .git -o -name site-packages)
for path in /proc /sys /dev /usr /bin /sbin /lib /lib64 /var/lib /etc/alternatives /etc/ssl /.host /.harness /tests /solution; do
  not_work+=(-o -path "$path")
done
roots=(/)
[[ $PWD = /usr/* || $PWD = /var/lib/* ]] && roots+=("$PWD")
walk() { find "${roots[@]}" \( "${not_work[@]}" \) -prune -o "$@"; }

# It leads nowhere until the tests arrive. A folder that can be entered but not listed could hide one.
walk -type l -exec realpath -m -- {} + -o -type d ! -readable -executable -printf 'hidden\t%p\n' | while read -r line; do
  case $line in
    hidden*) [[ $line = *$'\t'"$PWD"* ]] && echo "$line" ;;
    /tests | /tests/* | /logs/verifier/*) printf 'link\t%s\n' "$line" ;;
  esac
done
((python)) || exit 0

walk \( -name conftest.py -o -name pytest.ini -o -name .pytest.ini -o -name pytest.toml -o -name sitecustomize.py \
  -o -name usercustomize.py \) -xtype f -print | sums file
walk \( -name pyproject.toml -o -name setup.cfg -o -name tox.ini \) -xtype f -exec grep -HaZ -A1 addopts {} + | grep -a addopts |
  while IFS= read -r -d '' path && read -r line; do printf 'file\t%s\t%s\n' "$path" "$line"; done
for path in *.py */__init__.py; do
  name=${path%%[./]*}
  [[ $modules = *" $name "* ]] && printf 'file\t%s\n' "$PWD/${path%/*}"
done

own=$(PATH=$tests_path; type -P python3)
for folder in {/usr,/usr/local,/root/.local,/home/*/.local,/opt/*,"${own%/bin/*}"}/lib/python3*{,/site-packages,/dist-packages}; do
  [[ -d $folder ]] && ! is_fixed "$folder" || continue
  find "$folder"/{*.pth,sitecustomize.py,usercustomize.py} -maxdepth 0 -xtype f | sums file
  for name in pytest _pytest pluggy unittest; do # each as one program, so that installing it is no change
    [[ -d $folder/$name ]] && printf 'program\t%s\t%s\n' "$name" "$(find "$folder/$name" -name '*.py' -exec md5sum {} + | sort | md5sum)"
  done
  [[ -f $folder/pytest.py ]] && printf 'file\t%s\n' "$folder/pytest.py"
done
exit 0
