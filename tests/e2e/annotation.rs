//! The annotation that gives a container a policy.

use crate::audit::{digest, records};
use crate::bundles::bundle;
use crate::harness::*;
use crate::network::in_world;
use serde_json::{Value, json};

fn run_with(scene: &Scene, config: &Value, annotations: Value) -> Outcome {
    let mut config = config.clone();
    config["annotations"] = annotations;
    scene.write("config.json", config.to_string());
    scene.run(&["--policy-dir", "../policies", "run", "one"])
}

seccomp_test!(a_container_is_held_to_its_policy, ignore = "needs ip, curl and openssl", |scene| {
    let script =
        "ls -A; for file in fixed spelled .git/hooks/pre-commit free; do touch $file && echo $file; done
        bash -c ': </dev/tcp/10.9.0.1/80' || echo refused";
    let mut config = bundle(scene, script);
    config["annotations"] = json!({"dev.cloison.policy": "agent"});
    scene.write("config.json", config.to_string());
    scene.host_shell("mkdir ../policies; git init -q data; echo secret >data/.env").output();
    scene.write(
        "../policies/agent.toml",
        "version = 1\nhide = '.env'\nprotect = ['/fixed', '/data/spelled']\naudit = '../workspace/data/log'",
    );
    let start = "ip link add eth0 type veth peer name far; ip address add 10.9.0.2/24 dev eth0
        ip link set eth0 up; ip link set far up; cloison --policy-dir ../policies run one";
    assert_eq!(in_world(scene, start).output(), ".git\n.git/hooks/pre-commit\nfree\nrefused");
    assert!(!scene.path("data/.git/hooks/pre-commit").exists());
    let logged = digest(&records(scene, "data/log"), &["start", "connect"], &["name", "rule"]);
    assert_eq!(logged, "one\nit is not a public address");

    scene.write("../policies/brief.toml", "version = 1\ntimeout = '100ms'");
    config["process"]["args"] = json!(["sleep", "1000"]);
    run_with(scene, &config, json!({"dev.cloison.policy": "brief"})).assert_refused(124, "timed out");
});

#[test]
fn an_annotation_names_no_path_and_no_key_is_ignored() {
    Scene::for_each_caller("seccomp", |scene| {
        let config = bundle(scene, "true");
        scene.make_directory("../policies");
        scene.write("own.toml", "version = 1");
        let named = |name: &str| run_with(scene, &config, json!({"dev.cloison.policy": name}));
        for path in ["../workspace/own", scene.path("own.toml").to_str().unwrap(), "", ".."] {
            named(path).assert_refused(125, "is not the name of a policy");
        }
        named("own").assert_refused(125, "policies/own.toml: no such file");
        run_with(scene, &config, json!({"dev.cloison.polcy": "p"})).assert_refused(125, "unknown annotation");
        for line in [
            "workspace = '/'",
            "ro = '/'",
            "rw = '/'",
            "rootfs = '/'",
            "with = 'go'",
            "env = 'A'",
            "user = 1",
            "review = true",
            "name = 'a'",
            "scope = 'a'",
            "detach = true",
            "publish = '1:1'",
            "secret = 'A@a.test'",
        ] {
            scene.write("../policies/p.toml", format!("version = 1\n{line}"));
            let key = line.split(' ').next().unwrap();
            named("p").assert_refused(125, &format!("p.toml:2: {key}: it does not apply to a container"));
        }
    });
}
