//! Templates: names, builds, uploads and tags.

use super::*;
use crate::images::layout::gzip;
use crate::images::mock::{self, Registry};

/// Requests a build, and gives the path of its routes.
pub fn request(server: &Server, name: &str) -> String {
    let reply = server.call("POST", "/v3/templates", json!({"name": name})).expect(202);
    format!(
        "/templates/{}/builds/{}",
        reply["templateID"].as_str().unwrap(),
        reply["buildID"].as_str().unwrap()
    )
}

pub fn status(server: &Server, build: &str) -> Value {
    server.call("GET", &format!("{build}/status"), Value::Null).expect(200)
}

fn log_of(status: &Value) -> Vec<&str> {
    status["logEntries"].as_array().unwrap().iter().map(|entry| entry["message"].as_str().unwrap()).collect()
}

/// Gives the last status.
pub fn finish(server: &Server, build: &str, recipe: Value) -> Value {
    server.call("POST", &format!("/v2{build}"), recipe).expect(202);
    eventually(|| status(server, build)["status"] != "building");
    status(server, build)
}

#[track_caller]
pub fn build(server: &Server, name: &str, recipe: Value) -> Value {
    let status = finish(server, &request(server, name), recipe);
    assert_eq!(status["status"], "ready", "{status:#}");
    status
}

pub fn step(kind: &str, args: &[&str]) -> Value {
    json!({"type": kind, "args": args, "filesHash": "hash"})
}

pub fn read(server: &Server, template: &str, path: &str) -> String {
    let sandbox = server.create(json!({"templateID": template}));
    let reply = send(server.request_in(&sandbox, 49983, "GET", &format!("/files?path={path}")), "");
    server.call("DELETE", &sandbox.path(""), Value::Null).expect(204);
    reply.text()
}

/// How many names of images and snapshots the server has in the stores.
fn stored(scene: &Scene) -> (usize, usize) {
    let images = scene.run(&["image", "list"]).output().matches("cloison-serve").count();
    (images, scene.run(&["snapshot", "list", "-q"]).output().lines().count())
}

seccomp_test!(a_build_takes_each_kind_of_step_and_caches_it, |scene| {
    let server = Server::start(scene, &[]);
    // It has no accounts.
    let bare = TestImage::new([programs::layer(&["bash", "cat", "id", "stat"])]);
    scene.run(&["image", "tag", &bare.write_layout(scene, "../bare"), "bare"]).output();
    let first = request(&server, "app");
    let offer = || server.call("GET", "/templates/app/files/hash", Value::Null).expect(201);
    let upload = |offer: &Value, body: &[u8]| {
        send(Request::builder().method("PUT").uri(offer["url"].as_str().unwrap()), body)
    };
    upload(&offer(), &[1; 2048]).assert_error(400, "the upload");
    let (offered, files) =
        (offer(), Layer::new().file("src/a.txt", "copied\n").symlink("src/link", "/nowhere"));
    assert_eq!(offered["present"], false);
    upload(&offered, &gzip(&files.tar())).expect(200);
    upload(&offered, &files.tar()).assert_error(403, "has been used");
    assert_eq!(offer()["present"], true);

    let recipe = json!({"fromImage": "bare", "steps": [
        step("COPY", &["src/*", "in", "", ""]),
        step("ENV", &["A", "it's", "B", "$A ${C:-set}"]),
        step("RUN", &["cat in/a.txt >log; stat -c '%U %F' in/link >>log; echo $B $PWD >>log; echo shown"]),
        step("RUN", &["id -u >>/home/user/log; echo >/owned", "0"]),
        step("USER", &["other"]),
        step("WORKDIR", &["/srv/app"]),
        step("COPY", &["src/a.txt", "b.txt", "", "0600"]),
        step("RUN", &["{ cat /home/user/log; stat -c '%U %a' . b.txt; } >result"]),
    ]});
    let done = finish(&server, &first, recipe.clone());
    assert!(done["status"] == "ready" && log_of(&done).contains(&"shown"), "{done:#}");
    let rest = server.call("GET", &format!("{first}/status?logsOffset=2"), Value::Null).expect(200);
    assert_eq!(log_of(&rest), log_of(&done)[2..]);
    let expected = "copied\nuser symbolic link\nit's set /home/user\n0\nother 755\nother 600\n";
    assert_eq!(read(&server, "app", "/srv/app/result"), expected);
    server.call("POST", &format!("/v2{first}"), recipe.clone()).assert_error(400, "started already");

    let cached = |status: Value| log_of(&status).iter().filter(|line| **line == "cached").count();
    assert_eq!(cached(build(&server, "app", recipe.clone())), 6);
    assert_eq!(stored(scene), (1, 0));
    let mut forced = recipe;
    forced["steps"][6]["force"] = true.into();
    assert_eq!(cached(build(&server, "app", forced)), 4);
});

seccomp_test!(a_start_command_runs_on_in_each_sandbox, |scene| {
    let server = Server::start(scene, &[]);
    let start = "echo $$ >pid; exec sleep 1000";
    build(&server, "service", json!({"fromTemplate": "base", "startCmd": start, "readyCmd": "test -s pid"}));
    assert_eq!(stored(scene), (1, 1));
    server.crash();
    let server = Server::start_again(scene, &[]);
    let pid = read(&server, "service", "/home/user/pid");
    assert!(read(&server, "service", &format!("/proc/{}/cmdline", pid.trim())).contains("sleep"));
    server.call("DELETE", "/templates/service", Value::Null).expect(204);
    assert_eq!(stored(scene), (0, 0));

    let recipe = json!({"fromTemplate": "base", "startCmd": "echo why; exit 7", "readyCmd": "false"});
    let failed = finish(&server, &request(&server, "service"), recipe);
    assert_eq!(
        failed["reason"],
        json!({"message": "the start command exited with status 7", "step": "finalize"})
    );
    assert!(log_of(&failed).contains(&"why"));
    server.call("GET", "/templates/aliases/service", Value::Null).expect(404);
    assert_eq!(stored(scene), (0, 0));
});

seccomp_test!(tags_keep_builds_and_snapshots_serve_as_bases, |scene| {
    let server = Server::start(scene, &[]);
    let recipe = |base: &str, word: &str| json!({"fromTemplate": base, "steps": [step("RUN", &[&format!("echo {word} >>/tmp/log")])]});
    build(&server, "app:v1", recipe("base", "one"));
    server.call("POST", "/v2/sandboxes", json!({"templateID": "app"})).assert_error(404, "the tag 'default'");
    server.call("POST", "/templates/tags", json!({"target": "app:v1", "tags": ["default"]})).expect(201);
    let sandbox = server.create(json!({"templateID": "app"}));
    send(
        server
            .request_in(&sandbox, 49983, "POST", "/files?path=/tmp/log")
            .header("Content-Type", "application/octet-stream"),
        "two\n",
    )
    .expect(200);
    server
        .call("POST", &sandbox.path("/snapshots"), json!({"name": "app"}))
        .assert_error(409, "a template has that name");
    server.post(&sandbox, "/snapshots", json!({"name": "test"})).assert_error(403, "is the operator's");
    server.call("POST", &sandbox.path("/snapshots"), json!({"name": "saved"})).expect(201);
    build(&server, "app:v1", recipe("saved", "three"));
    assert_eq!(
        [read(&server, "app", "/tmp/log"), read(&server, "app:v1", "/tmp/log")],
        ["one\n", "two\nthree\n"]
    );
    assert_eq!(stored(scene), (2, 1));

    server.call("DELETE", "/templates/tags", json!({"name": "app", "tags": ["default"]})).expect(204);
    assert_eq!(server.call("GET", "/templates/app/tags", Value::Null).expect(200)[0]["tag"], "v1");
    server.call("DELETE", "/templates/saved%3Adefault", Value::Null).expect(204);
    server.call("DELETE", "/templates/saved%3Adefault", Value::Null).expect(404);
    assert_eq!(stored(scene), (1, 0));
    let page = server.call("GET", "/templates/app/builds?limit=1", Value::Null);
    assert_eq!((&page.expect(200)[0]["tags"], &page.headers["x-next-token"]), (&json!(["v1"]), &1.into()));
});

seccomp_test!(bad_builds_are_refused_or_fail_with_their_cause, |scene| {
    let server = Server::start(scene, &["--allow-image", "test"]);
    let create = |name: &str| server.call("POST", "/v2/sandboxes", json!({"templateID": name}));
    create("misspelt").assert_error(404, "template 'misspelt' not found");
    create("localhost/other:1").assert_error(403, "has not allowed");
    for (name, status) in [("base", 403), ("../x", 400), ("a:", 400), ("", 400)] {
        server.call("POST", "/v3/templates", json!({"name": name})).expect(status);
    }
    let path = request(&server, "app");
    for (recipe, status, cause) in [
        (json!({}), 400, "either fromImage or fromTemplate"),
        (json!({"fromImage": "oci:../image"}), 400, "a file of the host's"),
        (json!({"fromImage": "localhost/other"}), 403, "has not allowed"),
        (json!({"fromImage": "test", "fromImageRegistry": {"type": "aws"}}), 501, "aws"),
        (json!({"fromImage": "test", "steps": [step("VOLUME", &["/a"])]}), 400, "not a kind of step"),
        (json!({"fromImage": "test", "steps": [step("ENV", &["A"])]}), 400, "pairs"),
    ] {
        server.call("POST", &format!("/v2{path}"), recipe).assert_error(status, cause);
    }
    for (step, cause) in [
        (step("RUN", &["exit 3"]), "exited with status 3"),
        (step("RUN", &["true", "nobody"]), "there is no user \"nobody\""),
        (step("COPY", &["a", "b"]), "have not been uploaded"),
    ] {
        let failed =
            finish(&server, &request(&server, "app"), json!({"fromTemplate": "base", "steps": [step]}));
        assert!(failed["reason"]["message"].as_str().unwrap().contains(cause), "{failed:#}");
        assert_eq!((&failed["status"], &failed["reason"]["step"]), (&json!("error"), &json!("1")));
    }
    let endless = json!({"fromTemplate": "base", "steps": [step("RUN", &["echo begun; sleep 1000"])]});
    server.call("POST", &format!("/v2{path}"), endless).expect(202);
    eventually(|| log_of(&status(&server, &path)).contains(&"begun"));
    server.crash();
    eventually(|| !scene.run(&["list"]).output().contains("running"));
    let server = Server::start_again(scene, &[]);
    assert_eq!(status(&server, &path)["reason"]["message"], "the server stopped during the build");
});

seccomp_test!(the_interpreter_says_when_a_template_has_no_kernel, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({}));
    let post =
        |path: &str, body: Value| send(server.request_in(&sandbox, 49999, "POST", path), body.to_string());
    post("/execute", json!({"code": "1"})).assert_error(422, "kernel for python did not start");
    post("/execute", json!({"code": "1", "language": "r"})).assert_error(400, "no Jupyter kernel for r");
    post("/execute", json!({"code": "1", "context_id": "other"})).assert_error(404, "not found");
    post("/contexts", json!({"language": "../../etc"})).assert_error(400, "not the name of a language");
    post("/contexts", json!({})).expect(422);
    assert_eq!(
        send(server.request_in(&sandbox, 49999, "GET", "/contexts"), "")
            .expect(200)
            .as_array()
            .unwrap()
            .len(),
        1
    );
});

seccomp_test!(images_are_pulled_on_first_use_with_the_builds_login, |scene| {
    let registry = Registry::start();
    let server = Server::start(scene, &["--allow-image", &format!("{}/*", registry.host)]);
    for name in ["public", "private"] {
        registry.add(name, "1", &TestImage::new([Layer::new().file("name", name)]));
    }
    registry.intercept(|request, reply| {
        // That is `me:secret`.
        let is_allowed =
            !request.path.contains("private") || request.header("authorization") == "Basic bWU6c2VjcmV0";
        if is_allowed { reply } else { mock::Reply::new(401, "").header("WWW-Authenticate", "Basic") }
    });
    let [public, private] = ["public", "private"].map(|name| format!("{}/{name}:1", registry.host));
    std::thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| assert_eq!(read(&server, &public, "/name"), "public")))
    });
    assert_eq!(registry.requests("/public/blobs/").len(), 2);
    server.call("POST", "/v2/sandboxes", json!({"templateID": private})).assert_error(404, "401");
    let login = json!({"type": "registry", "username": "me", "password": "secret"});
    build(&server, "app", json!({"fromImage": private, "fromImageRegistry": login}));
    assert_eq!(read(&server, "app", "/name"), "private");
});

seccomp_test!(a_template_that_is_replaced_stays_for_those_that_are_starting_from_it, |scene| {
    let server = Server::start(scene, &[]);
    let source = server.create(json!({}));
    let replace = || server.post(&source, "/snapshots", json!({"name": "moving"})).expect(201);
    replace();
    std::thread::scope(|scope| {
        let create = || (0..4).for_each(|_| _ = server.create(json!({"templateID": "moving"})));
        let creators = [(); 3].map(|()| scope.spawn(create));
        while !creators.iter().all(|it| it.is_finished()) {
            replace();
        }
    });
    assert_eq!(stored(scene), (0, 1));
});
