//! The options of a bundle's mounts.

use crate::bundles::bundle;
use crate::harness::*;
use serde_json::{Value, json};

/// Adds a bind of `source` at each path, with those options.
fn add_binds(config: &mut Value, source: &str, binds: &[(&str, &str)]) {
    let bind = |(path, options): &(&str, &str)| json!({"destination": path, "source": source, "options": Vec::from_iter(options.split(','))});
    config["mounts"].as_array_mut().unwrap().extend(binds.iter().map(bind));
}

root_test!(only_a_recursive_bind_shows_submounts, ignore = "needs root", |scene| {
    let mut config = bundle(scene, "echo $(ls /plain/inner) $(ls /recursive/inner)");
    let tree =
        "mkdir -p tree/inner; touch tree/inner/under; mount -t tmpfs none tree/inner; touch tree/inner/over";
    scene.host_shell(tree).output();
    add_binds(&mut config, "tree", &[("/plain", "bind"), ("/recursive", "rbind")]);
    scene.write("config.json", config.to_string());
    assert_eq!(scene.run(&["run", "one"]).output(), "under over");
});

root_test!(a_slave_gets_the_hosts_later_mounts, ignore = "needs root", |scene| {
    let mut config = bundle(scene, "exec sh");
    let tree = "mkdir tree; mount -t tmpfs --make-shared none tree; mkdir tree/inner; touch tree/inner/under";
    scene.host_shell(tree).output();
    let binds = [("/private", "rbind,rprivate"), ("/slave", "rbind,rslave"), ("/guarded", "rbind,rslave,ro")];
    add_binds(&mut config, "tree", &binds);
    config["linux"] = json!({"maskedPaths": ["/slave/missing"]});
    scene.write("config.json", config.to_string());
    let mut shell = Running::start(&mut scene.cloison(&["run", "one"]));
    let list = "ls /private/inner; ls /slave/inner; ls /guarded/inner";
    assert_eq!(shell.ask(list), "under under under");
    scene.host_shell("mount -t tmpfs none tree/inner; touch tree/inner/over").output();
    assert_eq!(shell.ask(list), "under over over");
    assert!(shell.ask("touch /guarded/inner/new").contains("Read-only"));
    assert_eq!(shell.ask("echo made >/slave/inner/new"), "");
    assert_eq!(scene.read("tree/inner/new"), "made\n");
    scene.host_shell("umount --lazy tree/inner").output();
    assert_eq!(shell.ask(list), "under under under");
});

root_test!(a_read_only_path_in_a_slave_gets_no_writable_mount, ignore = "needs root", |scene| {
    let mut config = bundle(scene, "exec sh");
    scene
        .host_shell("mkdir tree; mount -t tmpfs --make-shared none tree; mkdir -p tree/kept/late tree/late")
        .output();
    add_binds(&mut config, "tree", &[("/slave", "rbind,rslave")]);
    config["linux"] = json!({"readonlyPaths": ["/slave/kept"]});
    scene.write("config.json", config.to_string());
    let mut shell = Running::start(&mut scene.cloison(&["run", "one"]));
    assert_eq!(shell.ask("ls /slave/kept"), "late");
    scene
        .host_shell("for it in tree/late tree/kept/late; do mount -t tmpfs none $it; touch $it/over; done")
        .output();
    assert_eq!(shell.ask("find /slave -name over"), "/slave/late/over");
});

seccomp_test!(a_dangling_link_makes_nothing_in_a_read_only_volume, |scene| {
    let mut config = bundle(scene, "true");
    scene.host_shell("mkdir volume; ln -s /made/by/link volume/cache").output();
    add_binds(&mut config, "volume", &[("/volume", "rbind,ro")]);
    add_binds(&mut config, "data", &[("/volume/cache", "rbind")]);
    scene.write("config.json", config.to_string());
    scene.run(&["run", "one"]);
    assert_eq!(scene.host_shell("ls volume").output(), "cache");
});

seccomp_test!(what_engines_send_by_default_is_accepted, |scene| {
    let mut config = bundle(scene, "cat /data/link; ! cat /strict/link 2>/dev/null; stat -fc %b /small");
    scene.host_shell("echo read >data/file; ln -s file data/link").output();
    add_binds(&mut config, "data", &[("/strict", "rbind,nosymfollow,sync,dirsync,rnoatime,rslave")]);
    let label = "system_u:object_r:container_file_t:s0:c1,c2";
    let options =
        ["nr_blocks=5", "nr_inodes=1k", "inode64", &format!("context=\"{label}\"")].map(String::from);
    config["mounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"destination": "/small", "type": "tmpfs", "options": options}));
    config["linux"] = json!({"mountLabel": label});
    config["process"]["apparmorProfile"] = "nerdctl-default".into();
    // A host that enforces the label would not let it use this directory.
    if !std::path::Path::new("/sys/fs/selinux/enforce").exists() {
        config["process"]["selinuxLabel"] = "system_u:system_r:container_t:s0:c1,c2".into();
    }
    scene.write("config.json", config.to_string());
    assert_eq!(scene.run(&["run", "one"]).output(), "read\n5");
});

root_test!(a_bind_keeps_the_flags_of_its_source, ignore = "needs root", |scene| {
    let mut config = bundle(scene, "grep -E ' /(kept|cleared) ' /proc/mounts | cut -d' ' -f4");
    scene.host_shell("mkdir tree; mount -t tmpfs -o nosuid,noexec,nosymfollow none tree").output();
    add_binds(&mut config, "tree", &[("/kept", "rbind"), ("/cleared", "rbind,suid,exec,symfollow")]);
    scene.write("config.json", config.to_string());
    assert_eq!(scene.run(&["run", "one"]).output(), "rw,nosuid,noexec,relatime,nosymfollow\nrw,relatime");
});

seccomp_test!(a_read_only_root_gets_a_mount_point_behind_dangling_links, |scene| {
    let mut config = bundle(scene, "cat /etc/resolv.conf /run/resolve/stub");
    let links = "echo bound >file; cd root; mkdir etc; ln -s ../var/run/resolve/stub etc/resolv.conf
        mkdir var; ln -s /run var/run; ln -s loop loop";
    scene.host_shell(links).output();
    add_binds(&mut config, "file", &[("/etc/resolv.conf", "bind")]);
    scene.write("config.json", config.to_string());
    assert_eq!(scene.run(&["run", "one"]).output(), "bound\nbound");
    add_binds(&mut config, "file", &[("/loop", "bind")]);
    scene.write("config.json", config.to_string());
    scene.run(&["run", "one"]).assert_refused(125, "too many levels of symbolic links");
});
