# Usage: sh program.sh JOURNAL RUN TICKS
# Its children ignore SIGTERM, and one would outlive it: only the worker can end them in time.
linger() {
    trap '' TERM
    for _ in $(seq "$1"); do
        echo "alive $run" >>"$journal"
        sleep "$2"
    done
}
journal=$1 run=$2
linger 600 1 >/dev/null 2>&1 &
linger "$3" 0.2 &
wait $!
