//! ACLs, attribute flags and file capabilities on host files and in images, through setfacl, chattr and setcap.

use crate::bundles::bundle;
use crate::harness::*;
use crate::images::layout::TestImage;
use crate::images::programs;
use serde_json::json;

/// `as USER COMMAND`
const AS: &str =
    "PATH=$PATH:/usr/sbin; as() { id=$1; shift; setpriv --reuid $id --regid $id --clear-groups \"$@\"; }";

/// Runs a script as root of a container, in the volume `data`.
fn in_container(scene: &Scene, on_the_host: &str, script: &str) -> String {
    let mut config = bundle(scene, &format!("{AS}\n{script}"));
    let all =
        ["CHOWN", "DAC_OVERRIDE", "FOWNER", "LINUX_IMMUTABLE", "NET_RAW", "SETFCAP", "SETGID", "SETUID"]
            .map(|name| format!("CAP_{name}"));
    config["process"]["capabilities"] = json!({"bounding": all, "permitted": all, "effective": all});
    scene.write("config.json", config.to_string());
    scene.host_shell(&format!("chmod 755 root data; cd data; {on_the_host}")).output();
    scene.run(&["run", "one"]).output()
}

root_test!(a_container_obeys_and_sets_the_acls_of_a_volume, ignore = "needs root and acl", |scene| {
    let on_the_host = "echo granted >old; chmod 600 old; setfacl -m u:10:r old";
    let script = "as 10 cat old; as 11 cat old 2>/dev/null || echo refused
        echo open >new; chmod 644 new; as 10 cat new; setfacl -m u:10:- new; as 10 cat new 2>/dev/null || echo denied
        setfacl -b new; as 10 cat new
        mkdir shared; touch shared/early; setfacl -dm u:10:rw shared; umask 077; touch shared/late; chmod 755 shared
        as 10 sh -c 'echo written >shared/late'; cp -a shared/late copy";
    assert_eq!(in_container(scene, on_the_host, script), "granted\nrefused\nopen\ndenied\nopen");
    let lists =
        scene.host_shell("cd data; getfacl -nsE new shared/early shared/late copy | grep 'file\\|:10:'");
    assert_eq!(lists.output(), "# file: shared/late\nuser:10:rw-\n# file: copy\nuser:10:rw-");
});

root_test!(
    a_container_sets_capabilities_but_no_flags_in_a_volume,
    ignore = "needs root, libcap2-bin and e2fsprogs",
    |scene| {
        let script = "cp /usr/bin/grep .; show() { as 10 ./grep CapEff /proc/self/status; }
        show; setcap cap_net_raw=ep grep; show; cp -a grep changed; echo >>changed; getcap changed
        chattr +i grep 2>&1 | grep -o 'not permitted'; lsattr -l marked | grep -o No_Dump";
        let shown = in_container(scene, "touch marked; chattr +d marked", script);
        assert_eq!(shown, "CapEff:\t0000000000000000\nCapEff:\t0000000000002000\nnot permitted\nNo_Dump");
        assert_eq!(
            scene.host_shell("/usr/sbin/getcap data/*; rm data/grep").output(),
            "data/grep cap_net_raw=ep"
        );
    }
);

seccomp_test!(
    a_guest_plants_nothing_in_the_workspace,
    ignore = "needs acl, libcap2-bin and e2fsprogs",
    |scene| {
        let script = "mkdir inner; touch file
        for it in 'setfacl -m u:10:rw file' 'setfacl -dm o:rwx inner' '/usr/sbin/setcap cap_chown=ep file' 'chattr +i file' 'chattr +a file'
        do $it 2>/dev/null && echo $it; done; cp -a file copy";
        assert_eq!(scene.run(&["do", "--user", "0", "sh", "-c", script]).output(), "");
        assert_eq!(scene.host_shell("getfacl -s inner file; /usr/sbin/getcap file; rm file").output(), "");
    }
);

seccomp_test!(a_default_acl_in_the_workspace_replaces_the_umask, ignore = "needs acl", |scene| {
    scene.host_shell("mkdir shared; setfacl -dm g:$(id -g):rwx,o:- shared").output();
    let script =
        "umask 077; mkdir shared/inner; touch plain shared/inner/file; cp -a shared/inner/file shared/copy
        stat -c %a plain shared/inner shared/inner/file shared/copy";
    assert_eq!(scene.run(&["do", "sh", "-ec", script]).output(), "600\n770\n660\n660");
});

#[test]
#[ignore = "needs acl and libcap2-bin"]
fn a_build_keeps_acls_and_capabilities() {
    Scene::as_ordinary_user("seccomp", |scene| {
        let tools = ["sh", "cat", "chmod", "getfacl", "grep", "mkdir", "setfacl", "/usr/sbin/setcap"];
        let image = TestImage::new([programs::layer(&tools)]).config(json!({"Env": ["PATH=/bin"]}));
        scene.run(&["image", "tag", &image.write_layout(scene, "../base"), "base"]).output();
        let dockerfile = "FROM base
RUN mkdir -m 700 /shared && setfacl -m u:10:rwx,d:u:10:rw /shared && echo inherited >/shared/file
RUN chmod 640 /shared/file && setcap cap_net_raw=ep /bin/grep";
        scene.write("Dockerfile", dockerfile);
        assert_eq!(scene.run(&["build", "-t", "built", "."]).status, Some(0));
        let script = "cat /shared/file; echo >/shared/new; getfacl -pnE /shared/file /shared/new | grep mask
            grep CapEff /proc/self/status; (echo >/shared/file) 2>/dev/null || echo masked";
        let outcome =
            scene.run(&["do", "--image", "built", "--no-workspace", "--user", "10", "sh", "-ec", script]);
        assert_eq!(outcome.output(), "inherited\nmask::r--\nmask::rw-\nCapEff:\t0000000000002000\nmasked");
    });
}

#[test]
#[ignore = "needs root and libcap2-bin"]
fn a_write_through_a_mapping_drops_a_files_capabilities() {
    Scene::for_each_caller("seccomp", |scene| {
        scene.write_program("tool", "old");
        let as_root = |command: &str, arguments: &[&str]| {
            run(std::process::Command::new(command).args(arguments).arg(scene.path("tool"))).output()
        };
        as_root("/usr/sbin/setcap", &["cap_net_raw=ep"]);
        scene.python("import mmap; file = open('tool', 'r+b'); mmap.mmap(file.fileno(), 0)[:] = b'new'");
        assert_eq!((&*scene.read("tool"), &*as_root("/usr/sbin/getcap", &[])), ("new", ""));
    });
}
