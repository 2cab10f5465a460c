# The functions for the scripts that remote.py runs on a machine, in bash. `folder` is set before.
# They need no Python, so a node can be stopped even if its environment has been removed.

step() { printf '\nshoal-step %s\n' "$1"; }
result() { printf '\nshoal-result %s %s\n' "$1" "$2"; }

# printf is built in, so the content is never on a command line.
write_file() {
  (umask 077 && mkdir -p "$folder" && printf %s "$2" >"$folder/$1.$$") &&
    mv -f "$folder/$1.$$" "$folder/$1" || exit
}

# Lasts until the script ends. Where the file system has no locks, the script goes on without.
lock_folder() {
  (umask 077 && mkdir -p "$folder") && exec 9>>"$folder/lock" || exit
  flock -n -E 2 9 2>/dev/null
  if [ $? = 2 ]; then
    step "waiting for another shoal up"
    flock 9
  fi
}

file_is() { [ -f "$folder/$1" ] && [ "$(<"$folder/$1")" = "$2" ]; }

# Runs one of the user's commands. As in Ray, the shell is an interactive login shell, because
# that is where conda and the like are set up. The output goes to a file, so that a daemon which
# the command leaves behind does not hold the connection open.
run_command() {
  step "$1"
  write_file command.log ""
  bash --login -i -c "[ ! -f ~/.bashrc ] || . ~/.bashrc; $2" \
    </dev/null >"$folder/command.log" 2>&1 9>&-
  local status=$?
  if [ $status != 0 ]; then
    tail -n 20 "$folder/command.log" |
      grep -av -e 'cannot set terminal process group' -e 'no job control' -e '^logout$'
    exit $((status == 255 ? 1 : status)) # That status would mean that ssh has failed.
  fi
}

# Sets `pid`. The boot and the start time tell the node from a later process with its id.
node_is_running() {
  local boot started stat
  [ -f "$folder/process" ] && read -r boot pid started <"$folder/process" || return
  [ "$boot" = "$boot_id" ] && { stat=$(<"/proc/$pid/stat"); } 2>/dev/null || return
  set -- ${stat##*) }
  [ "$1" != Z ] && [ "${20}" = "$started" ]
}

stop_node() {
  local signal deadline
  node_is_running && result stopped yes
  for signal in INT KILL; do
    node_is_running && step "stopping the node" && kill -$signal "$pid"
    deadline=$((SECONDS + 30))
    while node_is_running && ((SECONDS < deadline)); do sleep 0.05; done
  done
  if node_is_running; then
    echo "Process $pid does not end."
    exit 1
  fi
  rm -f "$folder/process" "$folder/token"
  # A node that was killed has left its own folder, with a copy of the token.
  if [ -f "$folder/roots" ]; then
    "$(<"$folder/python")" -P -m shoal ssh-node clear "$folder" </dev/null >/dev/null 2>&1 9>&- &&
      rm -f "$folder/roots"
  fi
  return 0
}

send_description() {
  if [ ! -f "$folder/description.json" ]; then
    echo 'The start commands ended without running `ray start`.'
    exit 1
  fi
  result description "$(<"$folder/description.json")"
}

# The input ends when the caller gives up or dies. What this script has started then ends too,
# apart from the node, which has a session of its own.
{ read -r _; kill -KILL -- -$$; } <&0 >/dev/null 2>&1 &
watchdog=$!
disown
trap 'kill $watchdog' EXIT

step "logging in"
boot_id=$(</proc/sys/kernel/random/boot_id)
cd ~ || exit
