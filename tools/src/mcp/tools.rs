//! The tools, as a client sees them.

use super::command::{self, Run};
use super::files::{self, ListFiles, ReadFile, WriteFile};
use super::output::Outputs;
use super::session::Session;
use crate::failure::Failure;
use crate::policy::Policy;
use crate::policy::network::NetworkMode;
use crate::serve::blocking;
use anyhow::{Context, Result};
use client::ErrorKind;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, JsonObject,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::schemars::{self, JsonSchema};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::sync::Arc;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadOutput {
    /// From the note in an earlier result.
    id: u64,
    /// How many bytes to skip.
    #[serde(default)]
    offset: usize,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Snapshot {
    /// The snapshot's name.
    name: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Diff {
    /// A line for each file, and no patch.
    #[serde(default)]
    stat: bool,
}

pub struct Tools {
    session: Arc<Session>,
    outputs: Outputs,
    list: Vec<Tool>,
}

fn tool<T: JsonSchema + 'static>(name: &'static str, is_read_only: bool, description: &'static str) -> Tool {
    let annotations = ToolAnnotations::new().read_only(is_read_only);
    Tool::new(name, description, JsonObject::new()).with_input_schema::<T>().with_annotations(annotations)
}

fn list(policy: &Policy) -> Vec<Tool> {
    let mut tools = vec![
        tool::<Run>(
            "run",
            false,
            "Run a shell command in the sandbox, and get its output and exit status. Each call has a new shell and no \
             input. Files and background processes last between calls.",
        ),
        tool::<ReadOutput>(
            "read_output",
            true,
            "Read more of an output that was cut, or that a background process adds to.",
        ),
        tool::<ReadFile>("read_file", true, "Read a text file of the sandbox, or see a PNG or JPEG image."),
        tool::<WriteFile>(
            "write_file",
            false,
            "Write a text file in the sandbox. Missing directories are made.",
        ),
        tool::<ListFiles>(
            "list_files",
            true,
            "List a directory of the sandbox. A directory's name ends in a slash.",
        ),
        tool::<Snapshot>(
            "snapshot",
            false,
            "Save the sandbox with its processes, memory and files, for rollback. It replaces a snapshot of the same name.",
        ),
        tool::<Snapshot>(
            "rollback",
            false,
            "Put the sandbox back as it was at a snapshot. Every snapshot is kept.",
        ),
    ];
    let diff = "Show the changes to the workspace as a patch. They wait until the user applies them.";
    tools.extend(policy.review.then(|| tool::<Diff>("diff", true, diff)));
    tools
}

/// A sentence on the host's directories that the guest writes directly, if there are any.
fn not_rolled_back(policy: &Policy) -> String {
    let workspace = policy.workspace.iter().filter(|_| !policy.review);
    let shares = policy.rw.iter().map(|share| share.target.as_ref().unwrap_or(&share.source));
    let paths = Vec::from_iter(workspace.chain(shares).map(|path| path.display().to_string()));
    match paths.is_empty() {
        true => String::new(),
        false => format!(
            " Writes to {} go straight to the user's files, and no rollback undoes them.",
            paths.join(", ")
        ),
    }
}

fn instructions(policy: &Policy) -> String {
    let mut text =
        String::from("These tools work in one Linux sandbox. Only the user can change what it may reach.");
    if let Some(workspace) = &policy.workspace {
        text += &format!(" The workspace is {}.", workspace.display());
    }
    if policy.review {
        text += " Changes to it wait for the user's review.";
    }
    let rules = policy.allow_host.iter().chain(policy.secret.iter().map(|secret| &secret.rule));
    let mut hosts = Vec::from_iter(rules.map(ToString::to_string));
    hosts.extend((policy.network == Some(NetworkMode::Open)).then(|| "every public address".into()));
    let hosts = if hosts.is_empty() { "no network".into() } else { hosts.join(", ") };
    format!("{text}{} The sandbox can reach {hosts}.", not_rolled_back(policy))
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T> {
    serde_json::from_value(arguments).context("invalid arguments")
}

fn describe(error: anyhow::Error) -> String {
    match error.downcast_ref().map(|error: &client::Error| error.kind) {
        Some(ErrorKind::NotRunning) => "the sandbox has ended, as it does at its time limit".into(),
        _ => Failure::from(error).message,
    }
}

impl Tools {
    pub fn new(session: Arc<Session>) -> Self {
        Self { list: list(session.policy()), session, outputs: Outputs::default() }
    }

    /// Parses the arguments, and does work that blocks.
    async fn work<A: DeserializeOwned + Send + 'static, T: Send + 'static>(
        &self,
        arguments: Value,
        work: fn(&Session, A) -> Result<T>,
    ) -> Result<T> {
        let (session, arguments) = (self.session.clone(), parse(arguments)?);
        blocking(move || work(&session, arguments)).await
    }

    async fn call(
        &self,
        name: &str,
        arguments: Value,
        cancelled: impl Future<Output = ()>,
    ) -> Result<CallToolResult> {
        let text = match name {
            "run" => {
                match command::run(self.session.clone(), &self.outputs, parse(arguments)?, cancelled).await? {
                    (text, true) => text,
                    (text, false) => return Ok(CallToolResult::error(vec![ContentBlock::text(text)])),
                }
            }
            "read_output" => {
                parse(arguments).and_then(|ReadOutput { id, offset }| self.outputs.read(id, offset))?
            }
            "read_file" => {
                let content =
                    self.work(arguments, |session, it| files::read(session.client().files(), it)).await?;
                return Ok(CallToolResult::success(vec![content]));
            }
            "write_file" => {
                self.work(arguments, |session, it| files::write(session.client().files(), it)).await?
            }
            "list_files" => self
                .outputs
                .show(self.work(arguments, |session, it| files::list(session.client().files(), it)).await?),
            "snapshot" => {
                self.work(arguments, |session, Snapshot { name }| session.save(name)).await?;
                format!("Saved.{}", not_rolled_back(self.session.policy()))
            }
            "rollback" => {
                self.work(arguments, |session, Snapshot { name }| session.roll_back(&name)).await?;
                format!("Rolled back.{}", not_rolled_back(self.session.policy()))
            }
            "diff" => match self.work(arguments, |session, Diff { stat }| session.diff(stat)).await? {
                output if output.size() == 0 => "There are no changes.".into(),
                output => self.outputs.show(output),
            },
            _ => anyhow::bail!("there is no tool {name}"),
        };
        Ok(CallToolResult::success(vec![ContentBlock::text(text)]))
    }
}

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("cloison", env!("CARGO_PKG_VERSION")))
            .with_instructions(instructions(self.session.policy()))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.list.clone()))
    }

    /// A failure is a result, so that the model sees it.
    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if !self.list.iter().any(|tool| tool.name == request.name) {
            return Err(ErrorData::invalid_params(format!("there is no tool {:.100}", request.name), None));
        }
        let arguments = request.arguments.unwrap_or_default().into();
        let result = self.call(&request.name, arguments, context.ct.cancelled()).await;
        Ok(result
            .unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(describe(error))]))
            .into())
    }
}
