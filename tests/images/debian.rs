//! Debian images that Docker has built, pulled from a registry and run by an ordinary user with no subordinate ids.

use crate::dockerfiles::{DEBIAN, FILES, PROLOGUE};
use crate::machine::Machine;

/// Each script can use the image `$image`, which is made from the directory of this name.
#[track_caller]
fn check(name: &str, script: &str, expected: &[&str]) {
    let (debian, machine) = (&*DEBIAN, Machine::start("docker", "runc"));
    let start = format!("files={FILES} debian={debian} image=localhost:5000/{name}\n{PROLOGUE}");
    let prepare = format!(
        ": >/etc/subuid; : >/etc/subgid; debian_base; registry 5000
        quietly docker build --network host -t $image $files/debian/{name}; quietly docker push $image
        quietly ours image pull $image"
    );
    assert_eq!(machine.shell(&format!("{start}\n{prepare}")), "");
    let printed = machine.shell(&format!("{start}\n{script}"));
    assert_eq!(printed.lines().collect::<Vec<_>>(), expected, "\n{printed}");
}

#[test]
fn a_guest_sees_the_tree_that_a_container_sees() {
    let script = r#"list="$(declare -f describe); describe /; getcap -r /usr /home | sort"
        docker run --rm $image bash -c "$list" >expected
        ours do --image $image --no-workspace bash -c "$list" | diff expected -
        (($(wc -l <expected) > 6000)); grep '^./usr/bin/sudo f\|^./home/agent d\|ping cap' expected"#;
    let expected =
        ["./home/agent d 755 1500:1500 ", "./usr/bin/sudo f 4755 0:0 ", "/usr/bin/ping cap_net_raw=ep"];
    check("task", script, &expected);
}

#[test]
fn a_guest_installs_packages_adds_users_and_uses_sudo() {
    let script = r#"quietly ours do --image $image --no-workspace --allow-host 127.0.0.1:8080 -d --name t1
        quietly ours exec -u agent t1 -- sudo apt-get update
        quietly ours exec t1 -- apt-get install -y jq
        echo '{"name": "copied"}' >task.json; ours cp task.json t1:/tmp/
        ours exec t1 -- sh -ec 'useradd -mu 50000 other; chown other:sudo /tmp/task.json; chmod 600 /tmp/task.json'
        ours exec -u agent t1 -- sh -ec 'stat -c "%U:%G %u" /tmp/task.json; sudo -u other jq -r .name /tmp/task.json'
        refused 'Permission denied' ours exec -u agent t1 -- cat /tmp/task.json
        refused 'not permitted' ours exec -u other t1 -- chown agent /tmp/task.json
        refused 'password is required' ours exec -u other t1 -- sudo -n true
        ours exec t1 -- su - other -c 'echo $(id -un) $PWD'; ours delete --force t1"#;
    check("task", script, &["other:sudo 50000", "copied", "other /home/other"]);
}

#[test]
fn postgres_makes_its_database_and_serves_it_as_its_own_user() {
    let script = r#"background setpriv --reuid 23456 --regid 23456 --clear-groups env HOME=$PWD/home \
            cloison do --image $image --no-workspace --name db -e POSTGRES_PASSWORD=secret
        await ours exec db -- pg_isready -h localhost || { cat background.log; false; }
        ask() { ours exec -e PGPASSWORD=$1 db -- psql -h localhost -U postgres -Atc "$2"; }
        ask secret 'select sum(n) from numbers'
        ask secret 'set force_parallel_mode = on; select count(*) from numbers'
        refused 'authentication failed' ask wrong 'select 1'
        ours exec db -- sh -c 'stat -c "%U %a" $PGDATA; stat -c %U /proc/$(head -n1 $PGDATA/postmaster.pid)/'
        ours kill db INT; wait $!; tail -n1 background.log | grep -o 'database system is shut down'"#;
    let expected = ["500500", "SET", "1000", "postgres 700", "postgres", "database system is shut down"];
    check("postgres", script, &expected);
}

#[test]
fn nginx_serves_port_80_and_logs_to_its_standard_streams() {
    let script = r#"setpriv --reuid 23456 --regid 23456 --clear-groups env HOME=$PWD/home \
            cloison do --image $image --no-workspace --name web -e GREETING=hello --publish 8000:80 >access 2>errors &
        await curl -f 127.0.0.1:8000 || { cat errors; false; }
        curl -sS 127.0.0.1:8000/; curl -so /dev/null 127.0.0.1:8000/absent
        ours exec web -- sh -c 'for it in $(grep -lx nginx /proc/[0-9]*/comm); do stat -c %U ${it%comm}; done | sort -u'
        ours kill web QUIT; wait $!
        grep -o 'GET /absent HTTP/1.1" 404' access; grep -o 'absent" failed' errors"#;
    check("nginx", script, &["hello", "root", "www-data", "GET /absent HTTP/1.1\" 404", "absent\" failed"]);
}
