//! HTTP requests, with redirects and retries. An `Authorization` goes to one origin only.

use super::settings;
use super::url::Url;
use crate::image::progress::Progress;
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};
use ureq::http::{self, Method, header};
use ureq::{Agent, Error};

pub const ATTEMPTS: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(120);
const REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A registry may hash and move a whole layer before it answers an upload.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(900);
const MAX_ERROR_SIZE: u64 = 64 << 10;

/// One for each origin. `None` after `cancel`.
type Agents = Option<Vec<(Url, Agent)>>;

pub struct Http<'a> {
    /// Whether the registry is on loopback. One that is not must not lead to the plain services that are.
    is_local: bool,
    agents: Mutex<Agents>,
    cancelled: Condvar,
    pub progress: &'a Progress,
}

pub struct Request<'a> {
    pub method: Method,
    pub url: Url,
    pub headers: Vec<(header::HeaderName, String)>,
    pub body: Body<'a>,
}

#[derive(Clone, Copy)]
pub enum Body<'a> {
    None,
    Bytes(&'a [u8]),
    File(&'a File),
}

pub struct Response {
    /// After redirects.
    pub url: Url,
    inner: http::Response<ureq::Body>,
}

/// The value of an `Authorization`, and a URL of the origin that it is for.
pub type Authorization<'a> = Option<(&'a str, &'a Url)>;

impl<'a> Request<'a> {
    pub fn new(method: Method, url: Url) -> Self {
        Self { method, url, headers: Vec::new(), body: Body::None }
    }

    pub fn header(mut self, name: header::HeaderName, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn body(self, media_type: &str, body: Body<'a>) -> Self {
        Self { body, ..self }.header(header::CONTENT_TYPE, media_type)
    }
}

impl Response {
    pub fn status(&self) -> u16 {
        self.inner.status().as_u16()
    }

    pub fn headers(&self, name: header::HeaderName) -> impl Iterator<Item = &str> {
        self.inner.headers().get_all(name).into_iter().filter_map(|value| value.to_str().ok())
    }

    pub fn location(&self) -> Result<Url> {
        let location = self.headers(header::LOCATION).next();
        self.url.join(location.with_context(|| format!("{} gave no Location", self.url))?)
    }

    pub fn into_reader(self) -> impl Read + use<> {
        self.inner.into_body().into_reader()
    }

    pub fn success(self) -> Result<Self> {
        if self.inner.status().is_success() { Ok(self) } else { Err(self.into_error()) }
    }

    /// Quotes the first of the errors that a registry lists.
    pub fn into_error(self) -> anyhow::Error {
        let summary = format!("{} answered {}", self.url, self.inner.status());
        let mut body = Vec::new();
        let _ = self.into_reader().take(MAX_ERROR_SIZE).read_to_end(&mut body);
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        match body["errors"][0]["message"].as_str().or(body["details"].as_str()) {
            Some(message) => anyhow!("{summary}: {message:.300}"),
            None => anyhow!(summary),
        }
    }
}

impl<'a> Http<'a> {
    pub fn new(registry: &Url, progress: &'a Progress) -> Self {
        let agents = Mutex::new(Some(Vec::new()));
        Self { is_local: registry.is_loopback(), agents, cancelled: Condvar::new(), progress }
    }

    fn agents(&self) -> MutexGuard<'_, Agents> {
        self.agents.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Ends every transfer and every wait at once. Each later request fails.
    pub fn cancel(&self) {
        self.agents().take().into_iter().flatten().for_each(|(_, agent)| agent.shutdown());
        self.cancelled.notify_all();
    }

    fn agent(&self, url: &Url) -> Result<Agent> {
        let mut agents = self.agents();
        let agents = agents.as_mut().context("it has been cancelled")?;
        if let Some((_, agent)) = agents.iter().find(|(known, _)| known.origin() == url.origin()) {
            return Ok(agent.clone());
        }
        let is_allowed = url.is_tls() || self.is_local && url.is_loopback();
        ensure!(is_allowed, "{url} is refused: plain HTTP is only for a registry on loopback");
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("cloison/", env!("CARGO_PKG_VERSION")))
            .proxy(settings::proxy(url)?)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(STALL_TIMEOUT))
            .timeout_per_write(Some(STALL_TIMEOUT));
        if url.is_tls() {
            config = config.tls_config(settings::tls(url)?);
        }
        let agent = config.build().new_agent();
        agents.push((url.clone(), agent.clone()));
        Ok(agent)
    }

    /// The outer error is a refusal of ours, and the inner one the connection's.
    pub fn send_once(
        &self,
        request: &Request<'_>,
        url: &Url,
        authorization: Authorization<'_>,
    ) -> Result<Result<Response, Error>> {
        let agent = self.agent(url)?;
        let mut builder = http::Request::builder().method(request.method.clone()).uri(url.uri());
        for (name, value) in &request.headers {
            builder = builder.header(name, value);
        }
        if let Some((value, _)) = authorization.filter(|(_, owner)| owner.origin() == url.origin()) {
            builder = builder.header(header::AUTHORIZATION, value);
        }
        let outcome = match request.body {
            Body::None => agent.run(builder.body(())?),
            Body::Bytes(bytes) => agent.run(builder.body(bytes)?),
            Body::File(mut file) => {
                file.rewind()?;
                let upload = agent.configure_request(builder.body(file)?);
                agent.run(upload.timeout_per_read(Some(UPLOAD_TIMEOUT)).build())
            }
        };
        Ok(outcome.map(|inner| Response { url: url.clone(), inner }))
    }

    /// Follows redirects. A body, which may hold a credential, never follows one to another origin.
    pub fn send(&self, request: &Request<'_>, authorization: Authorization<'_>) -> Result<Response> {
        let mut url = request.url.clone();
        for _ in 0..=REDIRECTS {
            let response = self.send_with_retries(request, &url, authorization)?;
            if !matches!(response.status(), 301..=303 | 307 | 308) {
                return Ok(response);
            }
            let next = response.location()?;
            let may_follow = matches!(request.body, Body::None) || next.origin() == url.origin();
            ensure!(may_follow, "{url} redirects a {} to {next}", request.method);
            url = next;
        }
        bail!("{} redirects more than {REDIRECTS} times", request.url)
    }

    fn send_with_retries(
        &self,
        request: &Request<'_>,
        url: &Url,
        authorization: Authorization<'_>,
    ) -> Result<Response> {
        let mut attempt = 0;
        loop {
            attempt += 1;
            let (asked, error) = match self.send_once(request, url, authorization)? {
                Ok(response) if matches!(response.status(), 408 | 429 | 500 | 502..=504) => {
                    let asked = response
                        .headers(header::RETRY_AFTER)
                        .find_map(|it| retry_after(it, SystemTime::now()));
                    (asked, response.into_error())
                }
                Ok(response) => return Ok(response),
                Err(error) if is_transient(&error) => (None, describe(error, url)),
                Err(error) => return Err(describe(error, url)),
            };
            self.wait(attempt, asked, error)?;
        }
    }

    /// Waits before the next attempt, or gives up with `error`.
    pub fn wait(&self, attempt: u32, asked: Option<Duration>, error: anyhow::Error) -> Result<()> {
        if attempt >= ATTEMPTS || self.agents().is_none() {
            return Err(error);
        }
        let wait = asked.unwrap_or(FIRST_WAIT * (1 << (attempt - 1)));
        let error = crate::failure::Failure::from(error);
        ensure!(wait <= LONGEST_WAIT, "{error}, and asks to wait for {} s", wait.as_secs());
        self.progress.say(format!("{error}; trying again in {:.1} s", wait.as_secs_f64()));
        drop(self.cancelled.wait_timeout_while(self.agents(), wait, |agents| agents.is_some()));
        Ok(())
    }
}

fn is_transient(error: &Error) -> bool {
    use ErrorKind::*;
    match error {
        Error::Io(error) => {
            matches!(error.kind(), ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof)
        }
        Error::Timeout(what) => !matches!(what, ureq::Timeout::Connect | ureq::Timeout::Resolve),
        _ => false,
    }
}

pub fn describe(error: Error, url: &Url) -> anyhow::Error {
    let cause = if let Error::Io(error) = error { anyhow!(error) } else { anyhow!("{error}") };
    cause.context(format!("cannot reach {url}"))
}

/// A number of seconds, or a date such as `Sun, 06 Nov 1994 08:49:37 GMT`.
fn retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    const MONTHS: [&str; 12] =
        ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
    match value.split_whitespace().collect::<Vec<_>>()[..] {
        [seconds] => seconds.parse().ok().map(Duration::from_secs),
        [_, day, month, year, time, "GMT"] => {
            let month = MONTHS.iter().position(|name| *name == month)? + 1;
            let date = humantime::parse_rfc3339(&format!("{year}-{month:02}-{day}T{time}Z")).ok()?;
            Some(date.duration_since(now).unwrap_or_default())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = humantime::parse_rfc3339("1994-11-06T08:49:30Z").unwrap();
        let seconds = |value| retry_after(value, now).map(|wait| wait.as_secs());
        assert_eq!(seconds("12"), Some(12));
        assert_eq!(seconds("Sun, 06 Nov 1994 08:49:37 GMT"), Some(7));
        assert_eq!(seconds("Sat, 05 Nov 1994 08:49:37 GMT"), Some(0));
        assert_eq!((seconds("-1"), seconds("soon")), (None, None));
    }
}
