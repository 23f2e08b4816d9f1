//! Runs one of the host's programs in a sandbox, for `ADD`: to download under the network's rules, or to decompress.

use super::Settings;
use super::sandbox::Sandbox;
use crate::policy::Policy;
use anyhow::{Context, Result};
use client::protocol::{ExitStatus, ProcessSpec, Stream};
use client::{Process, Streams};
use std::fs::File;
use std::io::{self, PipeReader, Read};

/// The program's standard output. If the program fails, so does the read that would have found the end.
pub struct Tool<'a> {
    name: &'static str,
    output: PipeReader,
    errors: PipeReader,
    process: Option<Process>,
    sandbox: Sandbox<'a>,
}

impl<'a> Tool<'a> {
    pub fn download(settings: &'a Settings<'a>, url: &str) -> Result<Self> {
        let arguments = [
            "-q",
            "--fail",
            "--silent",
            "--show-error",
            "--location",
            "--globoff",
            "--proto",
            "=http,https",
            url,
        ];
        Self::start(settings, settings.policy_for(true), "curl", &arguments, None)
    }

    pub fn decompress(settings: &'a Settings<'a>, name: &'static str, input: File) -> Result<Self> {
        Self::start(
            settings,
            Policy { audit: None, ..settings.policy_for(false) },
            name,
            &["-dc"],
            Some(input),
        )
    }

    fn start(
        settings: &'a Settings<'a>,
        policy: Policy,
        name: &'static str,
        arguments: &[&str],
        input: Option<File>,
    ) -> Result<Self> {
        let sandbox = Sandbox::start(settings, &Policy { disk: None, ..policy })?;
        let (mut streams, pipes) = Streams::pipes()?;
        match input {
            Some(file) => streams.fds[0] = file.into(),
            None => (streams.kinds[0], _) = (Stream::Null, streams.fds.remove(0)),
        }
        let process = sandbox.client.exec(ProcessSpec::new([&name].into_iter().chain(arguments)), streams);
        let process = process
            .map_err(|error| anyhow::Error::msg(error.message))
            .with_context(|| format!("this needs the host's {name}"))?;
        Ok(Self { name, output: pipes.stdout, errors: pipes.stderr, process: Some(process), sandbox })
    }

    fn finish(&mut self) -> io::Result<()> {
        let Some(process) = self.process.take() else { return Ok(()) };
        let exit = process.wait().map_err(io::Error::other)?;
        if exit.status == ExitStatus::Exited(0) {
            return Ok(());
        }
        let denials = self.sandbox.client.messages(0).map(|messages| messages.lines).unwrap_or_default();
        let mut said = Vec::new();
        (&mut self.errors).take(1000).read_to_end(&mut said)?;
        let said = String::from_utf8_lossy(&said);
        let status = format!("{} ended with status {}", self.name, exit.status.shell_code());
        let causes = said.lines().next().into_iter().chain(denials.last().map(String::as_str));
        Err(io::Error::other(causes.fold(status, |text, cause| format!("{text}; {}", cause.trim()))))
    }
}

impl Read for Tool<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.output.read(buffer)? {
            0 if !buffer.is_empty() => self.finish().map(|()| 0),
            count => Ok(count),
        }
    }
}
