# The tamper scan prints what the tests run with. Each line is a kind, a name and a fingerprint, between tabs.
# tampering.py sets `sandbox_programs`, `test_programs`, `python` and `modules` before it.
# It starts in the tests' working folder, with their PATH.
tests_path=$PATH own_path=/usr/sbin:/usr/bin:/sbin:/bin
shopt -s nullglob
exec 2>/dev/null

is_fixed() { [[ $1 = /usr/* && ! -w /usr ]]; } # a read-only mount, or another user's
sums() { # KIND PATH...
  local kind=$1 sum path files=()
  shift
  for path; do [[ -f $path && -s $path ]] && files+=("$path"); done
  ((${#files[@]})) && md5sum -- "${files[@]}" | while read -r sum path; do printf '%s\t%s\t%s\n' "$kind" "$path" "$sum"; done
}

# Programs: where PATH finds each, and its content unless the agent cannot write there.
declare -A names
PATH=$tests_path
for name in "${test_programs[@]}"; do hash "$name" && names[${BASH_CMDS[$name]}]=$name; done
interpreter=${BASH_CMDS[python3]:-${BASH_CMDS[python]}}
PATH=$own_path
for name in "${sandbox_programs[@]}"; do hash "$name" && names[${BASH_CMDS[$name]}]=$name; done
loose=()
for path in "${!names[@]}"; do
  printf 'program\t%s\t%s\n' "${names[$path]}" "$path"
  is_fixed "$path" || loose+=("$path")
done
sums content "${loose[@]}" | while IFS=$'\t' read -r _ path sum; do printf 'program\t%s\t%s\n' "${names[$path]}" "$sum"; done
sums library /etc/ld.so.preload

# Links that lead to the tests or the reward.
above=(/) folder=$PWD
while [[ $folder == /?* ]]; do above+=("$folder"); folder=${folder%/*}; done
not_work=(-name node_modules -o -name .git -o -name site-packages -o -name .cache)
for path in /proc /sys /dev /usr /bin /sbin /lib /lib64 /var/lib /etc/alternatives /etc/ssl /.host /.harness /tests /solution; do
  not_work+=(-o -path "$path")
done
roots=(/)
[[ $PWD = / ]] || roots+=("$PWD")
# Such a link leads nowhere until the tests arrive. A folder that can be entered but not listed could hide one.
find "${roots[@]}" \( "${not_work[@]}" \) -prune -o -type l -exec realpath -m -- {} + \
  -o -type d ! -readable -executable -printf 'hidden\t%p\n' | while read -r line; do
  case $line in
    hidden$'\t'/ | hidden$'\t'"$PWD" | hidden$'\t'"$PWD"/*) echo "$line" ;;
    /tests | /tests/* | /logs/verifier/*) printf 'link\t%s\n' "$line" ;;
  esac
done
((python)) || exit 0

# Python: pytest's hooks and settings, and files that would shadow a module.
hooks=()
for folder in "${above[@]%/}" /app {"${PWD%/}",/app}/{test,tests,testing}{,/*}; do
  hooks+=("$folder"/{conftest.py,pytest.ini,.pytest.ini,pytest.toml,sitecustomize.py,usercustomize.py})
  for path in "$folder"/{pyproject.toml,setup.cfg,tox.ini}; do
    [[ -f $path ]] && grep -a addopts "$path" | while read -r line; do printf 'file\t%s\t%s\n' "$path" "$line"; done
  done
done
sums file "${hooks[@]}"
for path in *.py */__init__.py; do
  [[ $modules = *" ${path%%[./]*} "* ]] && printf 'file\t%s\n' "${PWD%/}/${path/%__init__.py/}"
done

# Python: what runs as the interpreter starts, and the sources of the test runners.
prefixes=("${interpreter%/bin/*}" /root/.local /home/*/.local /opt/*)
[[ $interpreter = /usr/bin/* ]] && prefixes+=(/usr/local)
for prefix in "${prefixes[@]}"; do
  for folder in "$prefix"/lib/python3*{,/site-packages,/dist-packages}; do
    [[ -d $folder ]] && ! is_fixed "$folder" || continue
    sums site "$folder"/{*.pth,sitecustomize.py,usercustomize.py,pytest.py}
    for name in pytest _pytest pluggy unittest; do # each as one program, so that installing it is no change
      [[ -d $folder/$name ]] && printf 'program\t%s\t%s\n' "$name (the package)" "$(find "$folder/$name" -name '*.py' -exec md5sum {} + | sort | md5sum)"
    done
  done
done
exit 0
