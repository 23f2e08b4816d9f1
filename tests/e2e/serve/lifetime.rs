//! Making, finding, pausing and ending sandboxes.

use super::*;

/// Leaves a file and a process.
pub const WORK: &str =
    "sleep 1000 >/dev/null 2>&1 & until [ $(cat /proc/$!/comm) = sleep ]; do :; done; : >/tmp/file";
/// Fails without the file, and says whether the process is there.
pub const CHECK: &str =
    "cat /tmp/file; case $(cat /proc/[0-9]*/comm) in *sleep*) echo sleep;; *) echo gone;; esac";

fn ids(reply: &Reply) -> Vec<String> {
    reply.expect(200).as_array().unwrap().iter().map(|it| it["sandboxID"].as_str().unwrap().into()).collect()
}

seccomp_test!(a_sandbox_runs_until_it_is_killed_or_times_out, |scene| {
    let server = Server::start(scene, &[]);
    let [killed, timed, crashed] = [(); 3].map(|()| server.create(json!({"timeout": 1000})));
    server.health(&killed).expect(204);
    server.call("DELETE", &killed.path(""), Value::Null).expect(204);

    let end = || server.detail(&timed)["endAt"].as_str().unwrap().to_owned();
    let first = end();
    server.post(&timed, "/connect", json!({"timeout": 10})).expect(200);
    assert_eq!(end(), first);
    server.post(&timed, "/connect", json!({"timeout": 2000})).expect(200);
    assert!(end() > first);
    assert_eq!(timed.shell(scene, "echo here"), "here");
    server.post(&timed, "/timeout", json!({"timeout": 0})).expect(204);

    scene.run(&["kill", &crashed.id, "KILL"]).output();
    eventually(|| server.health(&crashed).status == 502);
    for sandbox in [&killed, &timed, &crashed] {
        server.health(sandbox).assert_error(502, "was not found");
        server.call("GET", &sandbox.path(""), Value::Null).expect(404);
        server.call("DELETE", &sandbox.path(""), Value::Null).expect(404);
    }
    eventually(|| stored(scene, "sandboxes").read_dir().unwrap().count() == 0);
    assert_eq!(scene.run(&["list", "--quiet"]).output(), "");

    let log = stored(scene, &format!("audit/{}.jsonl", timed.id));
    let audit = scene.run(&["audit", log.to_str().unwrap()]).output();
    assert!(["echo here", "timeout", "The log is whole"].iter().all(|it| audit.contains(it)), "{audit}");
    let metrics = server.call("GET", "/metrics", Value::Null).text();
    for line in [
        "cloison_sandboxes{state=\"running\"} 0",
        "cloison_sandbox_events_total{event=\"killed\"} 1",
        "cloison_sandbox_events_total{event=\"timed_out\"} 1",
        "cloison_sandbox_events_total{event=\"died\"} 1",
        "cloison_start_seconds_bucket{le=\"+Inf\"} 3",
    ] {
        assert!(metrics.lines().any(|it| it == line), "{line}\n{metrics}");
    }
    let log = scene.read("../serve.log");
    assert!(
        log.starts_with("cloison: serving at http://127.0.0.1:") && log.contains("the network is closed")
    );
    assert!(log.lines().skip(1).all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
    assert!(!log.contains(&server.key) && !log.contains(&killed.token));
});

seccomp_test!(a_list_is_filtered_and_paged, |scene| {
    let server = Server::start(scene, &[]);
    let [a, b, c] = ["x&y=%", "x&y=%", "z"].map(|value| server.create(json!({"metadata": {"k k": value}})));
    server.post(&b, "/pause", Value::Null).expect(204);
    let list = |query: &str| server.call("GET", &format!("/v2/sandboxes?{query}"), Value::Null);
    let since = server.detail(&b)["startedAt"].as_str().unwrap().replace('Z', "%2B00:00");
    for (query, expected) in [
        ("", &[&c, &b, &a][..]),
        ("order=asc&state=running", &[&a, &c]),
        ("metadata=k%252520k%3Dx%252526y%25253D%252525", &[&b, &a]),
        (&format!("startedAfter={since}"), &[&c, &b]),
        ("template=another", &[]),
    ] {
        assert_eq!(ids(&list(query)), Vec::from_iter(expected.iter().map(|it| &*it.id)), "{query}");
    }
    let page = list("limit=2");
    server.call("DELETE", &b.path(""), Value::Null).expect(204);
    let last = list(&format!("limit=2&nextToken={}", page.headers["x-next-token"].to_str().unwrap()));
    assert_eq!((ids(&page), ids(&last)), (vec![c.id, b.id], vec![a.id]));
    assert!(!last.headers.contains_key("x-next-token"));
    for query in ["limit=0", "limit=x", "state=gone", "startedAfter=noon", "order=up"] {
        assert_eq!(list(query).expect(400)["code"], 400, "{query}");
    }
});

seccomp_test!(pause_and_fork_keep_processes, |scene| {
    let server = Server::start(scene, &["--max-sandboxes", "2"]);
    let sandbox = server.create(json!({}));
    sandbox.shell(scene, WORK);
    server.post(&sandbox, "/pause", json!({})).expect(204);
    server.post(&sandbox, "/pause", json!({})).assert_error(409, "is paused");
    server.health(&sandbox).assert_error(502, "was not found");
    assert_eq!(server.detail(&sandbox)["state"], "paused");
    assert_eq!(server.post(&sandbox, "/connect", json!({})).expect(201)["envdAccessToken"], *sandbox.token);
    assert_eq!(sandbox.shell(scene, CHECK), "sleep");

    let forks = server.post(&sandbox, "/fork", json!({"count": 2, "timeout": 1000})).expect(201);
    let clone = Sandbox::of(forks[0]["sandbox"].clone());
    assert_eq!((clone.shell(scene, CHECK), &forks[1]["error"]["code"]), ("sleep".into(), &json!(429)));
    assert_ne!(clone.token, sandbox.token);

    server.post(&clone, "/pause", Value::Null).expect(204);
    let retain = |seconds| {
        server
            .call("PUT", &clone.path("/paused-retention"), json!({"pausedRetentionSeconds": seconds}))
            .expect(204)
    };
    retain(3600);
    assert!(server.detail(&clone)["expiresAt"].is_string());
    retain(0);
    server.post(&clone, "/connect", json!({})).expect(404);
    assert!(!scene.run(&["snapshot", "list"]).output().contains("serve"));
});

seccomp_test!(without_memory_only_the_files_are_kept, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({}));
    sandbox.shell(scene, WORK);
    let snapshots = [true, false]
        .map(|memory| server.post(&sandbox, "/snapshots", json!({"memory": memory})).expect(201));
    for (snapshot, expected) in snapshots.iter().zip(["sleep", "gone"]) {
        let copy = server.create(json!({"templateID": snapshot["snapshotID"]}));
        assert_eq!(copy.shell(scene, CHECK), expected);
    }
    let page = server.call("GET", "/snapshots?limit=1", Value::Null);
    assert_eq!((page.expect(200), &page.headers["x-next-token"]), (json!([snapshots[1]]), &1.into()));

    let images = || scene.run(&["image", "list"]).output().lines().count();
    let before = images();
    for (pause, connect) in [(false, true), (true, false)] {
        server.post(&sandbox, "/pause", json!({"memory": pause})).expect(204);
        server.post(&sandbox, "/connect", json!({"memory": connect})).expect(201);
        assert_eq!(sandbox.shell(scene, &format!("{CHECK}; echo more >>/tmp/count; {WORK}")), "gone");
    }
    assert_eq!(sandbox.shell(scene, "cat /tmp/count"), "more\nmore");
    server.call("DELETE", &sandbox.path(""), Value::Null).expect(204);
    assert_eq!(images(), before);
});

seccomp_test!(traffic_resumes_a_sandbox_that_its_deadline_has_paused, |scene| {
    let server = Server::start(scene, &[]);
    let sandbox = server.create(json!({"autoPause": true, "autoResume": {"enabled": true}}));
    sandbox.shell(scene, WORK);
    for _ in 0..2 {
        server.post(&sandbox, "/timeout", json!({"timeout": 0})).expect(204);
        let stranger = Sandbox { token: "wrong".into(), ..sandbox.clone() };
        server.health(&stranger).expect(502);
        assert_eq!(server.detail(&sandbox)["state"], "paused");
        server.health(&sandbox).expect(204);
        assert_eq!(sandbox.shell(scene, CHECK), "sleep");
    }
});

seccomp_test!(metrics_show_what_a_sandbox_uses, |scene| {
    let server = Server::start(scene, &["--disk", "64M"]);
    let sandbox = server.create(json!({}));
    sandbox.shell(scene, &format!("{WORK}; cat /bin/bash /bin/bash >/tmp/copy"));
    let metrics =
        |query: &str| server.call("GET", &sandbox.path(&format!("/metrics{query}")), Value::Null).expect(200);
    let last = || metrics("").as_array().unwrap().last().unwrap().clone();
    eventually(|| last()["diskUsed"].as_u64().unwrap() > 1 << 20);
    let sample = last();
    assert_eq!(sample["diskTotal"], 64 << 20);
    assert!(
        (1 << 16..sample["memTotal"].as_u64().unwrap()).contains(&sample["memUsed"].as_u64().unwrap()),
        "{sample}"
    );
    assert!((0.0..=100.0).contains(&sample["cpuUsedPct"].as_f64().unwrap()), "{sample}");
    assert_eq!(metrics("?start=1&end=2"), json!([]));
});

/// A process and its descendants.
fn family(pid: u32) -> Vec<u32> {
    [pid].into_iter().chain(children_of(pid).into_iter().flat_map(family)).collect()
}

seccomp_test!(an_idle_sandbox_never_wakes_and_has_no_inotify_instance, |scene| {
    let server = Server::start(scene, &[]);
    let [fresh, resumed] = [(); 2].map(|()| server.create(json!({})));
    resumed.shell(scene, WORK);
    server.post(&resumed, "/pause", Value::Null).expect(204);
    server.post(&resumed, "/connect", Value::Null).expect(201);
    let supervisor = |sandbox: &Sandbox| {
        let state: Value = serde_json::from_str(&scene.run(&["state", &sandbox.id]).output()).unwrap();
        state["pid"].as_u64().unwrap() as u32
    };
    let processes = [&fresh, &resumed].map(supervisor).map(family).concat();
    let switches =
        || Vec::from_iter(processes.iter().map(|pid| status_field(*pid, "voluntary_ctxt_switches")));
    eventually(|| {
        let before = switches();
        std::thread::sleep(std::time::Duration::from_millis(200));
        switches() == before
    });
    let descriptors = processes.iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/fd"))).flatten();
    let targets = Vec::from_iter(descriptors.flat_map(|entry| entry.unwrap().path().read_link()));
    assert!(targets.len() > 10 && !targets.contains(&"anon_inode:inotify".into()), "{targets:?}");
});
