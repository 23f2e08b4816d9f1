//! `cloison serve`, driven with plain HTTP.

#![allow(dead_code, reason = "each test uses only a part")]

mod access;
mod commands;
mod envd;
mod files;
mod lifetime;
mod network;
mod ports;
mod recovery;
mod replicas;
mod templates;

use crate::harness::*;
use crate::images::layout::{Entry, Layer, TestImage};
use crate::images::programs;
use serde_json::{Value, json};
use std::io::Read;
use ureq::http::{HeaderMap, Request, Response, request::Builder};

const PASSWD: &str = "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/bash\n";
const GROUP: &str = "root:x:0:\nuser:x:1000:\n";
const PROGRAMS: [&str; 5] = ["sh", "bash", "cat", "sleep", "id"];

/// Stores the image `test`. It has `PROGRAMS`, the accounts `root` and `user`, and then the layers.
pub fn store_image(scene: &Scene, layers: impl IntoIterator<Item = Layer>) {
    let base = programs::layer(&PROGRAMS).file("etc/passwd", PASSWD).file("etc/group", GROUP);
    let base = base.directory("root").with(Entry::directory("home/user").owner(1000, 1000));
    let image = TestImage::new([base].into_iter().chain(layers));
    scene.run(&["image", "pull", &image.write_layout(scene, "../image")]).output();
    scene.run(&["image", "tag", &image.id(), "test"]).output();
}

/// It is killed when it is dropped. Its sandboxes end with the test.
pub struct Server {
    pub process: Running,
    /// Such as `http://127.0.0.1:1234`.
    pub url: String,
    pub key: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

#[derive(Clone)]
pub struct Sandbox {
    pub id: String,
    pub token: String,
    /// The reply that announced it.
    pub created: Value,
}

impl Server {
    /// Stores the image `test`, and starts a server whose template `base` is that.
    pub fn start(scene: &Scene, flags: &[&str]) -> Self {
        store_image(scene, []);
        Self::start_again(scene, flags)
    }

    /// For a scene that has the image. The server's log is `../serve.log`.
    pub fn start_again(scene: &Scene, flags: &[&str]) -> Self {
        let mut command = scene.cloison(&["serve", "--listen", "127.0.0.1:0", "--template", "test"]);
        Self::of(scene, command.args(flags))
    }

    pub fn of(scene: &Scene, command: &mut std::process::Command) -> Self {
        let log = std::fs::File::options().append(true).create(true).open(scene.path("../serve.log"));
        let mut process = Running::start(command.stderr(log.unwrap()));
        let [url, _, key] = [(); 3].map(|()| process.line().split_once('=').unwrap().1.to_owned());
        Self { process, url, key }
    }

    /// Kills the server, and waits until it has gone.
    pub fn crash(mut self) {
        self.process.child.kill().unwrap();
        self.process.child.wait().unwrap();
    }

    /// A request with no credentials.
    pub fn request(&self, method: &str, path: &str) -> Builder {
        Request::builder().method(method).uri(format!("{}{path}", self.url))
    }

    /// A request for a port of a sandbox, with its access token.
    pub fn request_in(&self, sandbox: &Sandbox, port: u16, method: &str, path: &str) -> Builder {
        let request = self.request(method, path).header("E2b-Sandbox-Id", &sandbox.id);
        request.header("E2b-Sandbox-Port", port).header("X-Access-Token", &sandbox.token)
    }

    /// A control call. A null body is left out.
    pub fn call(&self, method: &str, path: &str, body: Value) -> Reply {
        let request = self.request(method, path).header("X-API-Key", &self.key);
        match body {
            Value::Null => send(request, ""),
            body => send(request.header("Content-Type", "application/json"), body.to_string()),
        }
    }

    /// `options` is the request's body, to which the template `base` is added if it names none.
    #[track_caller]
    pub fn create(&self, mut options: Value) -> Sandbox {
        options.as_object_mut().unwrap().entry("templateID").or_insert(json!("base"));
        Sandbox::of(self.call("POST", "/v2/sandboxes", options).expect(201))
    }

    #[track_caller]
    pub fn detail(&self, sandbox: &Sandbox) -> Value {
        self.call("GET", &sandbox.path(""), Value::Null).expect(200)
    }

    /// A control call on a sandbox, such as `/pause`.
    pub fn post(&self, sandbox: &Sandbox, route: &str, body: Value) -> Reply {
        self.call("POST", &sandbox.path(route), body)
    }

    pub fn health(&self, sandbox: &Sandbox) -> Reply {
        send(self.request_in(sandbox, 49983, "GET", "/health"), "")
    }
}

/// A path in what the server stores.
pub fn stored(scene: &Scene, path: &str) -> std::path::PathBuf {
    scene.path("../home/.local/share/cloison/serve").join(path)
}

impl Sandbox {
    pub fn of(created: Value) -> Self {
        let [id, token] = ["sandboxID", "envdAccessToken"].map(|key| created[key].as_str().unwrap().into());
        Self { id, token, created }
    }

    /// The output of a script that `cloison exec` runs in it.
    #[track_caller]
    pub fn shell(&self, scene: &Scene, script: &str) -> String {
        scene.run(&["exec", &self.id, "sh", "-ec", script]).output()
    }

    /// The path of a control route, such as `/sandboxes/ID/pause` for `/pause`.
    pub fn path(&self, rest: &str) -> String {
        format!("/sandboxes/{}{rest}", self.id)
    }
}

/// Returns once the head of the reply has come.
pub fn open(request: Builder, body: impl AsRef<[u8]>) -> Response<impl Read + 'static> {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
    let (agent, body) = (config.build().new_agent(), body.as_ref());
    let has_body = !body.is_empty() || request.method_ref().is_some_and(|it| it == "POST" || it == "PUT");
    let response =
        if has_body { agent.run(request.body(body).unwrap()) } else { agent.run(request.body(()).unwrap()) };
    response.unwrap().map(ureq::Body::into_reader)
}

pub fn send(request: Builder, body: impl AsRef<[u8]>) -> Reply {
    let ((head, mut reader), mut body) = (open(request, body).into_parts(), Vec::new());
    reader.read_to_end(&mut body).unwrap();
    Reply { status: head.status.as_u16(), headers: head.headers, body }
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// The JSON of a reply that must have this status. It is null if the body is empty.
    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text());
        if self.body.is_empty() { Value::Null } else { serde_json::from_slice(&self.body).unwrap() }
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, cause: &str) {
        let error = self.expect(status);
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
}
