//! Pulls and pushes, against a mock. The tier in tests/images has a real registry, and TLS.

use super::layout::{INDEX, Layer, MANIFEST, TestImage, descriptor, digest, gzip};
use super::mock::{Registry, Reply};
use super::stored::{count, listing};
use crate::harness::{Outcome, Running, Scene, run};
use serde_json::{Value, json};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// `user:secret`
const BASIC: &str = "dXNlcjpzZWNyZXQ=";

fn image(text: &str) -> TestImage {
    TestImage::new([Layer::new().file("base", "base"), Layer::new().file("top", text)]).compressed(gzip)
}

fn pull(scene: &Scene, name: &str) -> Outcome {
    scene.run(&["image", "pull", "-q", name])
}

fn clear(scene: &Scene) {
    scene.run(&["image", "prune", "--all"]).output();
}

fn configure_docker(scene: &Scene, config: Value) {
    if !scene.path("../home/.docker").exists() {
        scene.make_directory("../home/.docker");
    }
    scene.write("../home/.docker/config.json", config.to_string());
}

seccomp_test!(a_pull_fetches_only_the_layers_that_are_new, |scene| {
    let (registry, first, second) = (Registry::start(), image("1"), image("2"));
    let name = registry.add("a/b", "v", &first);
    let outcome = scene.run(&["image", "pull", &name]);
    assert_eq!(outcome.stderr.lines().filter(|line| line.ends_with(" stored")).count(), 2, "{outcome:?}");
    assert_eq!(outcome.output(), first.id());
    assert_eq!(pull(scene, &name).output(), first.id());
    assert_eq!(
        Vec::from_iter(registry.requests("manifests").into_iter().map(|it| it.method)),
        ["GET", "HEAD"]
    );
    registry.add("a/b", "v", &second);
    let inspect =
        |name: &str| serde_json::from_str::<Value>(&scene.run(&["image", "inspect", name]).output()).unwrap();
    assert_eq!(inspect(&name)["digest"], digest(&first.manifest()));
    assert_eq!(pull(scene, &name).output(), second.id());
    assert_eq!(listing(scene, &second.id()), ["base 100644 0:0 base", "top 100644 0:0 2"]);
    assert_eq!(registry.requests(&digest(&first.layers[0])).len(), 1);
    let pinned = format!("{}/a/b@{}", registry.host, digest(&first.manifest()));
    assert_eq!((&inspect(&pinned)["id"], &inspect(&name)["id"]), (&first.id().into(), &second.id().into()));
    pull(scene, &format!("{name}x")).assert_refused(125, "answered 404 Not Found: unknown\\u{1b}[2J");
    pull(scene, "127.0.0.1:1/a").assert_refused(125, "cannot reach http://127.0.0.1:1: connection refused");
});

seccomp_test!(an_image_gets_no_stored_layer_by_knowing_its_digest, |scene| {
    let (registry, stranger, private) = (Registry::start(), Registry::start(), image("private"));
    pull(scene, &registry.add("private", "v", &private)).output();
    let top = digest(&private.layers[1]);
    // Its configuration names the layer, and its manifest another blob.
    let claiming =
        TestImage { layers: image("other").layers, ..private.clone().config(json!({"Cmd": ["cat"]})) };
    for source in [registry.add("a", "v", &claiming), claiming.write_layout(scene, "claiming")] {
        pull(scene, &source).assert_refused(125, "it is not the layer that the configuration names");
    }
    // These have the very manifest and configuration, but not the layer.
    let lacking = top.clone();
    stranger.intercept(move |request, reply| {
        if request.method == "GET" && request.path.ends_with(&lacking) { Reply::new(404, "") } else { reply }
    });
    pull(scene, &stranger.add("private", "v", &private)).assert_refused(125, "404");
    let pinned = format!("{}/private@{}", stranger.host, digest(&private.manifest()));
    scene.run(&["image", "inspect", &pinned]).assert_refused(125, "there is no image");
    for (digest, blob) in private.blobs().into_iter().filter(|(digest, _)| *digest != top) {
        registry.put(&format!("b/blobs/{digest}"), blob);
    }
    pull(scene, &registry.add_manifest("b", "v", private.manifest())).assert_refused(125, "404");
    let layout = private.write_layout(scene, "copy");
    std::fs::remove_file(scene.path("copy/blobs").join(top.replace(':', "/"))).unwrap();
    pull(scene, &layout).assert_refused(125, "cannot open");
    let list = json!([{"Config": "c", "Layers": ["base", "absent"]}]).to_string();
    let archive = Layer::new().file("manifest.json", list).file("base", &private.layers[0]);
    scene.write("archive", archive.file("c", private.configuration.to_string()).tar());
    pull(scene, "docker-archive:archive").assert_refused(125, "the archive has no absent");

    registry.forget_requests();
    assert_eq!(pull(scene, &registry.add("shared", "v", &private)).output(), private.id());
    assert_eq!(Vec::from_iter(registry.requests(&top).into_iter().map(|it| it.method)), ["HEAD"]);
});

seccomp_test!(a_layer_that_fails_ends_the_other_transfers, |scene| {
    let names = ["fails", "stalls", "is-silent", "waits"];
    let (registry, image) =
        (Registry::start(), TestImage::new(names.map(|name| Layer::new().file(name, ""))));
    let (layers, all) = (image.layers.clone(), std::sync::Barrier::new(names.len()));
    registry.intercept(move |_, reply| {
        match layers.iter().position(|layer| *layer == reply.body).inspect(|_| _ = all.wait()) {
            Some(0) => Reply::new(404, ""),
            Some(1) => reply.stalling_after(100),
            Some(2) => loop {
                std::thread::park();
            },
            Some(_) => Reply::new(429, "").header("Retry-After", 120),
            None => reply,
        }
    });
    // The retries of the last two would outlast the test's time limit.
    pull(scene, &registry.add("a", "v", &image)).assert_refused(125, "404");
    assert_eq!(count(scene, "tmp"), 0);
});

seccomp_test!(a_terminal_gets_a_line_that_is_redrawn_and_then_erased, |scene| {
    let (registry, image) = (Registry::start(), image(""));
    let mut on_terminal = scene.host("python3");
    on_terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]).arg(&scene.binary);
    let shown = run(on_terminal.args(["image", "pull", &registry.add("a", "v", &image)])).output();
    assert!(
        shown.contains("\r\x1b[K0 of 2 layers, 0 B of ")
            && shown.ends_with(&format!("stored\r\n{}", image.id())),
        "{shown:?}"
    );
});

seccomp_test!(layers_download_side_by_side, |scene| {
    let (registry, image) = (Registry::start(), image(""));
    let (layers, both) = (image.layers.clone(), std::sync::Barrier::new(2));
    registry.intercept(move |_, reply| {
        layers.contains(&reply.body).then(|| both.wait());
        reply
    });
    assert_eq!(pull(scene, &registry.add("a", "v", &image)).output(), image.id());
});

seccomp_test!(an_index_gives_the_image_for_this_platform, |scene| {
    let registry = Registry::start();
    let entry = |architecture: &str, variant: &str| {
        let image = image(&format!("{architecture}{variant}"));
        registry.add("a", "other", &image);
        let mut entry = descriptor(MANIFEST, &image.manifest());
        entry["platform"] = json!({"os": "linux", "architecture": architecture, "variant": variant});
        entry
    };
    let index =
        |entries: &[Value]| json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).to_string();
    let all = index(&[entry("arm64", "v8"), entry("amd64", "v3"), entry("amd64", "")]);
    registry.add_manifest("a", "all", all.clone().into());
    let pinned = format!("{}/a@{}", registry.host, digest(all.as_bytes()));
    assert_eq!(pull(scene, &pinned).output(), image("amd64").id());
    let foreign = registry.add_manifest("a", "arm", index(&[entry("arm64", "")]).into());
    pull(scene, &foreign).assert_refused(125, "no image for linux/amd64, only for: linux/arm64");
    let nested = (0..5).fold(all, |inner, _| {
        registry.add_manifest("a", "inner", inner.clone().into());
        index(&[descriptor(INDEX, inner.as_bytes())])
    });
    pull(scene, &registry.add_manifest("a", "deep", nested.into()))
        .assert_refused(125, "more than 4 indexes");
});

seccomp_test!(each_thing_that_a_registry_sends_is_verified, |scene| {
    let (registry, image) = (Registry::start(), image(""));
    registry.add("a", "v", &image);
    let pinned = format!("{}/a@{}", registry.host, digest(&image.manifest()));
    let config = image.configuration.to_string().into_bytes();
    for (blob, what) in [
        (image.manifest(), "the manifest"),
        (config, "the configuration"),
        (image.layers[1].clone(), "the layer"),
    ] {
        // In a layer, this byte is a time that gzip ignores.
        registry.intercept(move |_, mut reply| {
            (reply.body == blob).then(|| reply.body[5] ^= 1);
            reply
        });
        let outcome = pull(scene, &pinned);
        assert!(outcome.stderr.contains(what), "{outcome:?}");
        outcome.assert_refused(125, "and should be sha256:");
    }
    registry.intercept(|_, _| Reply::new(200, vec![b' '; 5 << 20]));
    pull(scene, &pinned).assert_refused(125, "larger than 4 MiB");
    assert_eq!([count(scene, "images"), count(scene, "names")], [0; 2]);
});

seccomp_test!(a_pull_retries_as_the_registry_asks, |scene| {
    let (registry, image, calls) = (Registry::start(), image(""), AtomicUsize::new(0));
    let name = registry.add("a", "v", &image);
    registry.intercept(move |request, reply| {
        match request.path.contains("manifests").then(|| calls.fetch_add(1, Relaxed)) {
            Some(0) => Reply::new(429, "").header("Retry-After", 0),
            Some(1) => Reply::new(503, ""),
            _ => reply,
        }
    });
    let outcome = scene.run(&["image", "pull", &name]);
    assert!(outcome.stderr.contains("429 Too Many Requests; trying again in 0.0 s"), "{outcome:?}");
    assert_eq!(outcome.output(), image.id());
    for (wait, requests, cause) in [(0, 5, "429 Too Many Requests"), (3600, 1, "asks to wait for 3600 s")] {
        registry.forget_requests();
        registry.intercept(move |_, _| Reply::new(429, "").header("Retry-After", wait));
        pull(scene, &name).assert_refused(125, cause);
        assert_eq!(registry.requests("manifests").len(), requests);
    }
});

seccomp_test!(a_broken_download_is_resumed, |scene| {
    let (registry, image) = (Registry::start(), TestImage::new([Layer::new().file("a", [7; 9000])]));
    let (name, layer) = (registry.add("a", "v", &image), digest(&image.layers[0]));
    registry.intercept(|_, reply| reply.breaking_after(4000));
    assert_eq!(pull(scene, &name).output(), image.id());
    let ranges: Vec<_> = registry.requests(&layer).iter().map(|it| it.header("range").to_string()).collect();
    assert_eq!(ranges, ["", "bytes=4000-", "bytes=8000-"]);
    clear(scene);
    // This registry ignores a range.
    let whole = image.layers[0].clone();
    registry.intercept(move |_, reply| {
        if reply.status == 206 { Reply::new(200, &whole) } else { reply.breaking_after(4000) }
    });
    assert_eq!(pull(scene, &name).output(), image.id());
    clear(scene);
    registry.intercept(
        |_, reply| if reply.status == 206 { Reply::new(404, "") } else { reply.breaking_after(4000) },
    );
    pull(scene, &name).assert_refused(125, "404 Not Found");
    assert_eq!(count(scene, "layers"), 0);
});

seccomp_test!(a_login_goes_to_the_registry_alone, |scene| {
    let (registry, storage, image) = (Registry::start(), Registry::start(), image(""));
    let (name, _) = (registry.add("a", "v", &image), storage.add("a", "v", &image));
    let redirect_to = |base: String| {
        registry.intercept(move |request, reply| {
            match request.header("authorization").strip_prefix("Basic ") {
                Some(BASIC) if request.path.contains("blobs") => {
                    Reply::new(307, "").header("Location", format!("{base}{}", request.path))
                }
                Some(BASIC) => reply,
                _ => Reply::new(401, "").header("WWW-Authenticate", r#"Basic realm="r""#),
            }
        })
    };
    redirect_to(format!("http://{}", storage.host));
    pull(scene, &name).assert_refused(125, &format!("may need `docker login {}`", registry.host));
    configure_docker(scene, json!({"auths": {&registry.host: {"username": "user", "password": "wrong"}}}));
    pull(scene, &name).assert_refused(125, "401 Unauthorized (with your login to");
    configure_docker(scene, json!({"auths": {&registry.host: {"auth": BASIC}}}));
    assert_eq!(pull(scene, &name).output(), image.id());
    clear(scene);
    let challenge = format!(r#"Bearer realm="http://{}/token""#, storage.host);
    storage.intercept(move |_, _| Reply::new(401, "").header("WWW-Authenticate", &challenge));
    pull(scene, &name).assert_refused(125, "401 Unauthorized");
    assert_eq!(storage.requests("").iter().map(|it| it.header("authorization")).collect::<Vec<_>>(), [""; 4]);
    // Were it not refused, this too would reach only the mock.
    redirect_to(format!("http://{}", storage.host.replace("127.0.0.1", "0.0.0.0")));
    pull(scene, &name).assert_refused(125, "plain HTTP is only for a registry on loopback");
    redirect_to(String::new());
    pull(scene, &name).assert_refused(125, "redirects more than 10 times");
});

seccomp_test!(tokens_are_fetched_and_renewed, |scene| {
    let (registry, server) = (Registry::start(), Registry::start());
    let image = TestImage::new([Layer::new()]);
    let name = registry.add("a/b", "v", &image);
    let issued = AtomicUsize::new(0);
    server.intercept(move |_, _| {
        Reply::new(200, json!({"access_token": issued.fetch_add(1, Relaxed).to_string()}).to_string())
    });
    let challenge =
        format!(r#"Bearer realm="http://{}/token",service="s",scope="repository:a/b:pull""#, server.host);
    // The first token expires after the manifest.
    registry.intercept(move |request, reply| match request.header("authorization") {
        "Bearer 0" if request.path.contains("manifests") => reply,
        "" | "Bearer 0" => Reply::new(401, "").header("WWW-Authenticate", &challenge),
        _ => reply,
    });
    let last = || server.requests("/token").pop().unwrap();
    assert_eq!(pull(scene, &name).output(), image.id());
    assert_eq!((server.requests("").len(), &*last().path), (2, "/token?service=s&scope=repository:a/b:pull"));
    configure_docker(scene, json!({"auths": {&registry.host: {"auth": BASIC}}}));
    pull(scene, &name).output();
    assert_eq!(last().header("authorization"), format!("Basic {BASIC}"));
    configure_docker(scene, json!({"auths": {&registry.host: {"identitytoken": "a&b"}}}));
    pull(scene, &name).output();
    assert!(
        String::from_utf8(last().body).unwrap().contains("grant_type=refresh_token&refresh_token=a%26b&")
    );
    let elsewhere = format!("http://{}/other", registry.host);
    server.intercept(move |_, _| Reply::new(307, "").header("Location", &elsewhere));
    pull(scene, &name).assert_refused(125, "redirects a POST");
    assert!(registry.requests("other").is_empty());
});

seccomp_test!(a_credential_helper_is_not_looked_for_in_the_callers_path, |scene| {
    let (registry, image) = (Registry::start(), image(""));
    let name = registry.add("a", "v", &image);
    let helper = r#"#!/bin/sh
        cat > "$HOME/asked"; pwd >> "$HOME/asked"; echo '{"Username": "user", "Secret": "secret"}'"#;
    scene.write_program("docker-credential-test", helper);
    configure_docker(scene, json!({"credsStore": "test"}));
    let pull_with =
        |variable| run(scene.cloison(&["image", "pull", "-q", &name]).env(variable, &scene.workspace));
    assert_eq!(pull_with("PATH").output(), image.id());
    registry.intercept(|request, reply| match request.header("authorization").strip_prefix("Basic ") {
        Some(BASIC) => reply,
        _ => Reply::new(401, "").header("WWW-Authenticate", "Basic"),
    });
    pull_with("PATH").assert_refused(125, "or CLOISON_CREDENTIAL_HELPER_PATH");
    assert!(!scene.path("../home/asked").exists());
    assert_eq!(pull_with("CLOISON_CREDENTIAL_HELPER_PATH").output(), image.id());
    assert_eq!(scene.read("../home/asked"), format!("{}/\n", registry.host));
});

seccomp_test!(mirrors_are_tried_first, |scene| {
    let ([registry, mirror, empty], image) = ([(); 3].map(|()| Registry::start()), image(""));
    let name = registry.add("library/a", "v", &image);
    let pull_with = |mirrors: &[&Registry]| {
        let list: Vec<_> = mirrors.iter().map(|it| format!("{}=http://{}", registry.host, it.host)).collect();
        run(scene.cloison(&["image", "pull", "-q", &name]).env("CLOISON_REGISTRY_MIRRORS", list.join(",")))
    };
    mirror.add("library/a", "v", &image);
    assert_eq!(pull_with(&[&empty, &mirror]).output(), image.id());
    assert!(registry.requests("").is_empty());
    let outcome = pull_with(&[&empty]);
    assert!(
        outcome.stderr.starts_with(&format!("cloison: the mirror http://{} failed", empty.host)),
        "{outcome:?}"
    );
    assert_eq!(outcome.output(), image.id());
    // The test's network namespace has only loopback, so Docker Hub itself is out of reach.
    ["../home/.config", "../home/.config/docker"].into_iter().for_each(|path| scene.make_directory(path));
    let settings = json!({"registry-mirrors": [format!("http://{}/", mirror.host)]});
    scene.write("../home/.config/docker/daemon.json", settings.to_string());
    assert_eq!(pull(scene, "a:v").output(), image.id());
    assert_eq!(mirror.requests("ns=docker.io")[0].path, "/v2/library/a/manifests/v?ns=docker.io");
});

seccomp_test!(the_callers_proxy_is_used_but_not_for_loopback, |scene| {
    let (registry, proxy, image) = (Registry::start(), Registry::start(), image(""));
    proxy.intercept(|_, _| Reply::new(403, ""));
    let address = format!("http://user:secret@{}", proxy.host);
    let pull = |name: &str| run(scene.cloison(&["image", "pull", "-q", name]).env("HTTPS_PROXY", &address));
    assert_eq!(pull(&registry.add("a", "v", &image)).output(), image.id());
    let outcome = pull("registry.test/a");
    assert!(!outcome.stderr.contains("secret"));
    outcome.assert_refused(125, "403");
    let [request] = &proxy.requests("")[..] else { panic!("{:?}", proxy.requests("")) };
    assert_eq!((&*request.method, &*request.path), ("CONNECT", "registry.test:443"));
    assert!(request.header("proxy-authorization").ends_with(BASIC));
});

seccomp_test!(a_push_sends_only_what_the_registry_lacks, |scene| {
    let (registry, base, image) =
        (Registry::start(), TestImage::new([Layer::new().file("base", "base")]), image("top"));
    pull(scene, &registry.add("base", "v", &base)).output();
    let name = format!("{}/new:v", registry.host);
    scene.run(&["image", "tag", &image.write_layout(scene, "layout"), &name]).output();
    let uploads = || registry.requests("uploads/session?state=1&digest=").len();
    let outcome = scene.run(&["image", "push", &name]);
    assert!(outcome.stderr.contains("mounted from base"), "{outcome:?}");
    let pinned = outcome.output();
    assert_eq!(
        pinned,
        format!("{}/new@{}", registry.host, digest(&registry.requests("new/manifests")[0].body))
    );
    assert_eq!((scene.run(&["image", "push", &name]).output(), uploads()), (pinned, 2));
    clear(scene);
    assert_eq!(pull(scene, &name).output(), image.id());
    let (other, calls) = (Registry::start(), AtomicUsize::new(0));
    other.intercept(move |request, reply| {
        if request.method == "PUT" && calls.fetch_add(1, Relaxed) == 0 { Reply::new(416, "") } else { reply }
    });
    scene.run(&["image", "push", &name, &format!("{}/a", other.host)]).output();
    assert_eq!(other.requests("uploads/session").len(), 4);
    scene.run(&["image", "push", &image.id()]).assert_refused(125, "add a destination");
    registry.intercept(|_, _| Reply::new(403, r#"{"errors": [{"message": "denied"}]}"#));
    scene.run(&["image", "push", "-q", &image.id(), &name]).assert_refused(125, "403 Forbidden: denied");
});

seccomp_test!(a_sandbox_pulls_its_image_and_holds_it_but_not_the_login, |scene| {
    let registry = Registry::start();
    let name = registry.add("a", "v", &TestImage::new([super::programs::layer(&["sh"])]));
    registry.intercept(|request, reply| match request.header("authorization").strip_prefix("Basic ") {
        Some(BASIC) => reply,
        _ => Reply::new(401, "").header("WWW-Authenticate", "Basic"),
    });
    configure_docker(scene, json!({"auths": {&registry.host: {"auth": BASIC}}}));
    let mut sandbox =
        Running::start(&mut scene.cloison(&["do", "--image", &name, "sh", "-c", "echo ready; read line"]));
    assert_eq!(sandbox.line(), "ready");
    let [sentry, _] = sandbox.sentry_and_gofer();
    assert!(heap_has(sentry, &name) && !heap_has(sentry, BASIC));
    scene.run(&["image", "remove", &name]).assert_refused(125, "is in use");
    sandbox.finish();

    registry.forget_requests();
    scene.run(&["do", "--image", &name, "--no-workspace", "-d", "--name", "kept"]).output();
    scene.run(&["image", "remove", &name]).assert_refused(125, "is in use");
    scene.run(&["delete", "--force", "kept"]).output();
    scene.run(&["image", "remove", &name]).output();
    assert!(registry.requests("").is_empty());
});

fn heap_has(pid: u32, text: &str) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let range = maps.lines().find(|line| line.ends_with("[heap]")).unwrap().split([' ', '-']);
    let range: Vec<_> = range.take(2).map(|address| u64::from_str_radix(address, 16).unwrap()).collect();
    let mut heap = vec![0; (range[1] - range[0]) as usize];
    std::fs::File::open(format!("/proc/{pid}/mem")).unwrap().read_exact_at(&mut heap, range[0]).unwrap();
    String::from_utf8_lossy(&heap).contains(text)
}
