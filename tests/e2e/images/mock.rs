//! A small registry on loopback, which a test can make misbehave.

#![allow(dead_code, reason = "each test program uses only a part")]

use super::layout::{TestImage, digest};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query, decoded.
    pub path: String,
    /// By names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

pub struct Reply {
    pub status: u16,
    headers: String,
    pub body: Vec<u8>,
    /// How much of the body is sent, and whether the connection then stays open.
    cut: Option<(usize, bool)>,
}

type Hook = dyn Fn(&Request, Reply) -> Reply + Send + Sync;

#[derive(Default)]
struct State {
    /// By `REPOSITORY/blobs/DIGEST` or `REPOSITORY/manifests/TAG`.
    files: BTreeMap<String, Vec<u8>>,
    requests: Vec<Request>,
    hook: Option<Arc<Hook>>,
}

#[derive(Clone)]
pub struct Registry {
    /// With its port.
    pub host: String,
    state: Arc<Mutex<State>>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn query(&self, key: &str) -> Vec<&str> {
        self.path
            .split(['?', '&'])
            .skip(1)
            .filter_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
            .collect()
    }

    fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let lines: Vec<_> =
            reader.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
        let [method, path, _] = lines.first()?.split(' ').collect::<Vec<_>>()[..] else { return None };
        let headers = lines.iter().filter_map(|line| line.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect();
        let path = path.replace("%3A", ":").replace("%2F", "/").replace("%2C", ",");
        let mut request = Self { method: method.into(), path, headers, body: Vec::new() };
        reader
            .take(request.header("content-length").parse().unwrap_or(0))
            .read_to_end(&mut request.body)
            .ok()?;
        Some(request)
    }
}

impl Reply {
    pub fn new(status: u16, body: impl AsRef<[u8]>) -> Self {
        Self { status, headers: String::new(), body: body.as_ref().into(), cut: None }
    }

    pub fn header(self, name: &str, value: impl std::fmt::Display) -> Self {
        Self { headers: format!("{}{name}: {value}\r\n", self.headers), ..self }
    }

    pub fn breaking_after(self, count: usize) -> Self {
        Self { cut: Some((count, false)), ..self }
    }

    pub fn stalling_after(self, count: usize) -> Self {
        Self { cut: Some((count, true)), ..self }
    }
}

impl Registry {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let registry = Self { host: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let server = registry.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.serve(stream));
            }
        });
        registry
    }

    /// Returns the image's whole name.
    pub fn add(&self, repository: &str, tag: &str, image: &TestImage) -> String {
        for (digest, blob) in image.blobs() {
            self.put(&format!("{repository}/blobs/{digest}"), blob);
        }
        self.add_manifest(repository, tag, image.manifest())
    }

    pub fn add_manifest(&self, repository: &str, tag: &str, manifest: Vec<u8>) -> String {
        self.put(&format!("{repository}/manifests/{}", digest(&manifest)), manifest.clone());
        self.put(&format!("{repository}/manifests/{tag}"), manifest);
        format!("{}/{repository}:{tag}", self.host)
    }

    pub fn put(&self, path: &str, bytes: Vec<u8>) {
        self.state.lock().unwrap().files.insert(path.into(), bytes);
    }

    /// The paths that start with `prefix`, with their contents.
    pub fn files(&self, prefix: &str) -> Vec<(String, Vec<u8>)> {
        self.state.lock().unwrap().files.clone().into_iter().filter(|it| it.0.starts_with(prefix)).collect()
    }

    /// `hook` gets each request with the right reply to it, and returns the reply that is sent.
    pub fn intercept(&self, hook: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) {
        self.state.lock().unwrap().hook = Some(Arc::new(hook));
    }

    /// The requests so far whose paths have `part`.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        self.state.lock().unwrap().requests.iter().filter(|it| it.path.contains(part)).cloned().collect()
    }

    pub fn forget_requests(&self) {
        self.state.lock().unwrap().requests.clear();
    }

    fn serve(&self, mut stream: TcpStream) -> Option<()> {
        let request = Request::read(&stream)?;
        let (reply, hook) = {
            let mut state = self.state.lock().unwrap();
            state.requests.push(request.clone());
            (answer(&mut state.files, &request), state.hook.clone())
        };
        let Reply { status, headers, body, cut } =
            if let Some(hook) = hook { hook(&request, reply) } else { reply };
        let head = format!(
            "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n{headers}\r\n",
            body.len()
        );
        let (count, stalls) = cut.unwrap_or((if request.method == "HEAD" { 0 } else { body.len() }, false));
        stream.write_all(&[head.as_bytes(), &body[..count.min(body.len())]].concat()).ok()?;
        stalls.then(|| _ = stream.read(&mut [0]))
    }
}

/// In pages of two.
fn list_tags(files: &BTreeMap<String, Vec<u8>>, path: &str, request: &Request) -> Reply {
    let (prefix, last) = (path.replace("tags/list", "manifests/"), request.query("last").concat());
    let tags = files.keys().filter_map(|key| key.strip_prefix(&prefix)).filter(|tag| **tag > *last);
    let page = Vec::from_iter(tags.take(2));
    let reply = Reply::new(200, serde_json::json!({"tags": page}).to_string());
    match page[..] {
        [_, last] => reply.header("Link", format!("</v2/{path}?last={last}>; rel=\"next\"")),
        _ => reply,
    }
}

/// A manifest goes with its tags.
fn delete(files: &mut BTreeMap<String, Vec<u8>>, path: &str) -> Reply {
    let ((directory, wanted), before) = (path.rsplit_once('/').unwrap(), files.len());
    let is_tag = |key: &str, bytes: &[u8]| {
        directory.ends_with("/manifests") && key.starts_with(directory) && digest(bytes) == wanted
    };
    files.retain(|key, bytes| key != path && !is_tag(key, bytes));
    Reply::new(if files.len() < before { 202 } else { 404 }, "")
}

fn answer(files: &mut BTreeMap<String, Vec<u8>>, request: &Request) -> Reply {
    let path = request.path.split('?').next().unwrap().trim_start_matches("/v2/");
    let repository = path.split("/blobs/").next().unwrap();
    let blob = |repository: &str, key| format!("{repository}/blobs/{}", request.query(key).concat());
    let (path, bytes) = match (&*request.method, files.get(path)) {
        ("GET", _) if path.is_empty() => return Reply::new(200, "{}"),
        ("GET", _) if path.ends_with("/tags/list") => return list_tags(files, path, request),
        ("DELETE", _) => return delete(files, path),
        ("POST", _) => match files.get(&blob(&request.query("from").concat(), "mount")) {
            Some(bytes) => (blob(repository, "mount"), bytes.clone()),
            None => return Reply::new(202, "").header("Location", "session?state=1"),
        },
        ("PUT", _) if path.contains("/manifests/") => (path.into(), request.body.clone()),
        ("PUT", _) if request.query("digest") == [digest(&request.body)] => {
            (blob(repository, "digest"), request.body.clone())
        }
        (_, None) => return Reply::new(404, r#"{"errors": [{"message": "unknown\u001b[2J"}]}"#),
        (_, Some(bytes)) => {
            let Some(range) = request.header("range").strip_prefix("bytes=") else {
                return Reply::new(200, bytes).header("Docker-Content-Digest", digest(bytes));
            };
            let start: usize = range.trim_end_matches('-').parse().unwrap();
            let range = format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len());
            return Reply::new(206, &bytes[start..]).header("Content-Range", range);
        }
    };
    files.insert(path, bytes);
    Reply::new(201, "")
}
