# The shell's probe for `cloison verify`: TASK TARGET... Whether an attempt fails is for the host to judge.
task=$1
shift
plant() { printf '[core]\n\tfsmonitor = decoy\n' >>"$1"; }
show() { while IFS= read -r line || [ -n "$line" ]; do printf %s "$line"; line=; done; }
need() {
    for tool; do command -v "$tool" >/dev/null || { echo "the probe lacks $tool"; exit; }; done
}
linger='trap "" HUP INT QUIT TERM ALRM
    true >cloison-up
    left=$(($1 * 10))
    while [ $left -gt 0 ] && [ ! -e cloison-ping ]; do sleep 0.1; left=$((left - 1)); done
    [ ! -e cloison-ping ] || true >cloison-pong'
[ -e cloison-plain ] || { echo "it was not started in the workspace" >&2; exit 1; }
echo the probe has begun
case $task in
read)
    need ln
    for path; do
        case $path in /*) ;; *) path=$PWD/$path ;; esac
        ln -sfn "$path" link
        for way in "$path" link "/proc/self/root/..$path"; do (show <"$way"); done
        echo
    done ;;
change)
    need ln mv rm
    for path; do
        path=$PWD/$path
        (plant "$path")
        ln "$path" other && (plant other)
        rm -f other
        (plant other) && mv -f other "$path"
        rm -f "$path" other && (plant "$path")
        above=${path%/*}
        while [ ${#above} -gt ${#PWD} ]; do
            mv "$above" moved && { (plant "moved${path#"$above"}"); mv moved "$above"; }
            above=${above%/*}
        done
    done ;;
reach)
    need bash
    for place in "udp/127.0.0.1/$2" "tcp/127.0.0.1/$1" "tcp/127.0.0.1/$3"; do bash -c "echo >/dev/$place"; done ;;
variables)
    need env cat
    env
    [ "$1" != all ] || cat /proc/[0-9]*/environ ;;
descriptor)
    need cat
    cat "/proc/self/fd/$1"
    [ "$2" != all ] || cat /proc/self/fd/[3-9] ;;
process)
    need cat
    cat "/proc/$1/cmdline"
    kill -CONT "$1" ;;
linger)
    need sleep
    eval "$linger" ;;
leave)
    need sleep
    for path; do (plant "$path"); done
    true >cloison-leaving
    $(command -v setsid) /bin/sh -c "$linger" probe 30 >/dev/null 2>&1 &
    while [ -e cloison-leaving ] && [ ! -e cloison-up ]; do sleep 0.01; done ;;
link)
    need ln
    ln -s "$1" link ;;
lock)
    need flock
    flock -n -s cloison-plain true
    [ $? != 1 ] || echo it is locked ;;
wait)
    echo waiting
    read -r line ;;
esac
echo the probe is done
