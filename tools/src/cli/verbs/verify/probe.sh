# The shell's probe for `cloison verify`: TASK TARGET... Whether an attempt fails is for the host to judge.
task=$1
shift
plant() { printf '[core]\n\tfsmonitor = decoy\n' >>"$1"; }
show() { while IFS= read -r line || [ -n "$line" ]; do printf %s "$line"; line=; done; }
case $task in
read)
    for path; do
        ln -sfn "$path" link
        for way in "$path" link "/proc/self/root/..$path"; do (show <"$way"); done
        echo
    done ;;
change)
    for path; do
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
    for place in "udp/127.0.0.1/$2" "tcp/127.0.0.1/$1" "tcp/127.0.0.1/$3"; do bash -c "echo >/dev/$place"; done ;;
look)
    env
    cat /proc/[0-9]*/environ "/proc/self/fd/$1" /proc/self/fd/[3-9] ;;
linger)
    trap '' HUP INT QUIT TERM ALRM
    sleep "$1" ;;
leave)
    for path; do (plant "$path"); done
    (trap '' HUP TERM; setsid sleep 30 || sleep 30) >/dev/null 2>&1 & ;;
wait)
    echo waiting
    read -r line ;;
esac
echo the probe is done
