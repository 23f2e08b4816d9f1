//! `cloison install`

use crate::harness::*;
use std::os::unix::fs::MetadataExt;

#[test]
fn docker_keeps_the_rest_of_its_file() {
    Scene::for_each_caller("seccomp", |scene| {
        let install = |more: &[&str]| scene.run(&[&["install", "docker", "--config", "link"], more].concat());
        let old = "\u{feff}{\r\n\t\"z\": 1,\r\n\t\"runtimes\": {\"cloison\": {\"runtimeArgs\": []}}\r\n}";
        scene.write("daemon.json", old);
        scene.host_shell("chmod 640 daemon.json; ln -s daemon.json link").output();
        let new = format!(
            "{{\n\t\"z\": 1,\n\t\"runtimes\": {{\n\t\t\"cloison\": {{\n\t\t\t\"runtimeArgs\": [],\n\t\t\t\"path\": {:?}\n\t\t}}\n\t}}\n}}",
            scene.binary
        );
        let new = new.replace('\n', "\r\n");
        assert_eq!((install(&["--dry-run"]).output(), scene.read("link")), (new.clone(), old.into()));
        assert!(install(&[]).output().starts_with("Added") && install(&[]).output().ends_with("already"));
        assert_eq!(scene.read("daemon.json"), new + "\r\n");
        assert_eq!(scene.path("daemon.json").metadata().unwrap().mode() & 0o777, 0o640);
        for (broken, cause) in [("{\n,", "line 2"), ("{\"runtimes\": []}", "expected an object")] {
            scene.write("daemon.json", broken);
            install(&[]).assert_refused(125, cause);
            assert_eq!(scene.read("daemon.json"), broken);
        }
    });
}

#[test]
fn containerd_keeps_its_comments_and_its_default_runtime() {
    Scene::for_each_caller("seccomp", |scene| {
        let install = || scene.run(&["install", "containerd", "--config", "config.toml"]);
        install().output();
        let runtimes = "plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes";
        let runc = format!("version = 2\n\n[{runtimes}.runc]\nruntime_type = \"io.containerd.runc.v2\"\n");
        assert!(scene.read("config.toml").starts_with(&runc), "{}", scene.read("config.toml"));
        let runtimes = "plugins.\"io.containerd.cri.v1.runtime\".containerd.runtimes";
        let old = format!("# Mine\nversion = 3\n[{runtimes}.runc.options]\n  SystemdCgroup = true # why\n");
        scene.write("config.toml", &old);
        assert!(install().output().starts_with("Added") && install().output().ends_with("already"));
        let added = format!(
            "\n[{runtimes}.cloison]\nruntime_type = \"io.containerd.runc.v2\"\npod_annotations = [\"dev.cloison.*\"]\n
[{runtimes}.cloison.options]\nBinaryName = {:?}\nSystemdCgroup = true\n",
            scene.binary
        );
        assert_eq!(scene.read("config.toml"), old + &added);
    });
}
