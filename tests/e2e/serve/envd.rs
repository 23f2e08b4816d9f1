//! A client of envd's calls.

use super::*;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub struct Envd<'a> {
    pub server: &'a Server,
    pub sandbox: &'a Sandbox,
    pub user: &'a str,
}

/// The messages of a reply.
pub struct Stream(Box<dyn Read>);

pub fn envelope(message: &Value) -> Vec<u8> {
    let text = message.to_string();
    [&[0][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

/// A `StartRequest` as the SDKs make it.
pub fn bash(script: &str) -> Value {
    json!({"process": {"cmd": "/bin/bash", "args": ["-c", script]}, "stdin": false})
}

impl Server {
    /// As `user`.
    pub fn envd<'a>(&'a self, sandbox: &'a Sandbox) -> Envd<'a> {
        Envd { server: self, sandbox, user: "user" }
    }
}

impl Envd<'_> {
    pub fn request(&self, method: &str, path: &str) -> Builder {
        let user = format!("Basic {}", STANDARD.encode(format!("{}:", self.user)));
        self.server.request_in(self.sandbox, 49983, method, path).header("Authorization", user)
    }

    /// `method` is such as `process.Process/List`.
    pub fn call(&self, method: &str, message: Value) -> Reply {
        let request = self.request("POST", &format!("/{method}"));
        send(request.header("Content-Type", "application/json"), message.to_string())
    }

    pub fn stream_request(&self, method: &str) -> Builder {
        self.request("POST", &format!("/{method}")).header("Content-Type", "application/connect+json")
    }

    pub fn stream(&self, method: &str, message: Value) -> Stream {
        Stream::of(self.stream_request(method), envelope(&message))
    }

    /// Returns the `ProcessSelector` too.
    #[track_caller]
    pub fn start(&self, request: Value) -> (Value, Stream) {
        let mut stream = self.stream("process.Process/Start", request);
        (stream.started(), stream)
    }

    pub fn send_input(&self, process: &Value, text: &str) -> Reply {
        let input = json!({"stdin": STANDARD.encode(text)});
        self.call("process.Process/SendInput", json!({"process": process, "input": input}))
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let (output, end) = self.start(bash(script)).1.finish();
        assert_eq!(end["exitCode"], 0, "{output}");
        output.trim_end().into()
    }
}

impl Stream {
    pub fn of(request: Builder, body: Vec<u8>) -> Self {
        let response = open(request, body);
        assert_eq!(response.status(), 200);
        Self(Box::new(response.into_body()))
    }

    #[track_caller]
    pub fn next(&mut self) -> Value {
        let mut head = [0; 5];
        self.0.read_exact(&mut head).unwrap();
        let mut message = vec![0; u32::from_be_bytes(head[1..].try_into().unwrap()) as usize];
        self.0.read_exact(&mut message).unwrap();
        serde_json::from_slice(&message).unwrap()
    }

    #[track_caller]
    pub fn started(&mut self) -> Value {
        let message = self.next();
        assert!(message["event"]["start"]["pid"].is_u64(), "{message}");
        message["event"]["start"].clone()
    }

    /// Adds a data event to `output`, with a `!` before what is from standard error. Returns any other message.
    fn read_output(&mut self, output: &mut String) -> Option<Value> {
        let message = self.next();
        let Some(data) = message["event"]["data"].as_object() else { return Some(message) };
        for (stream, bytes) in data {
            output.extend((stream == "stderr").then_some('!'));
            *output += &String::from_utf8_lossy(&STANDARD.decode(bytes.as_str().unwrap()).unwrap());
        }
        None
    }

    #[track_caller]
    pub fn read_until(&mut self, text: &str) {
        let mut output = String::new();
        while !output.contains(text) {
            assert_eq!(self.read_output(&mut output), None, "{output}");
        }
    }

    /// The rest of the output, and the end event.
    #[track_caller]
    pub fn finish(mut self) -> (String, Value) {
        let mut output = String::new();
        let end = std::iter::repeat_with(|| self.read_output(&mut output)).flatten().next().unwrap();
        assert!(end["event"]["end"].is_object(), "{end}");
        assert_eq!(self.next(), json!({}));
        (output, end["event"]["end"].clone())
    }

    #[track_caller]
    pub fn assert_error(mut self, code: &str, cause: &str) {
        let Value::Object(error) = &self.next()["error"] else { panic!("it has not failed") };
        assert!(error["code"] == code && error["message"].as_str().unwrap().contains(cause), "{error:?}");
    }
}
