//! What a client asks a build to do. All of it is checked before the first step.

use super::pull::Login;
use crate::build::has_wildcard;
use crate::policy::user::UserSpec;
use serde::Deserialize;

const MAX_STEPS: usize = 4096;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Recipe {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    pub from_image_registry: Option<Login>,
    /// Take no step from the cache.
    pub force: Option<bool>,
    pub steps: Vec<Step>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(try_from = "RawStep")]
pub struct Step {
    /// For the log.
    pub text: String,
    pub instruction: Instruction,
    /// Take neither this step nor a later one from the cache.
    pub force: bool,
}

pub enum Instruction {
    Run { command: String, user: Option<String> },
    Copy { hash: String, source: String, destination: String, owner: Option<String>, mode: Option<u32> },
    Env(Vec<(String, String)>),
    Workdir(String),
    User(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawStep {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

/// An upload has only what its pattern matched, so all that is below the pattern's plain start is copied.
fn plain_start(pattern: &str) -> String {
    Vec::from_iter(pattern.split('/').take_while(|name| !has_wildcard(name))).join("/")
}

impl TryFrom<RawStep> for Step {
    type Error = String;

    fn try_from(RawStep { kind, args, files_hash, force }: RawStep) -> Result<Self, String> {
        let kind = kind.to_ascii_uppercase();
        let optional = |index: usize| args.get(index).filter(|it| !it.is_empty()).cloned();
        let required = |index| optional(index).ok_or(format!("{kind} lacks an argument"));
        let user =
            |text: String| text.parse::<UserSpec>().map(|_| text).map_err(|error| format!("{kind}: {error}"));
        let mode = |text: String| {
            u32::from_str_radix(&text, 8)
                .ok()
                .filter(|mode| *mode <= 0o7777)
                .ok_or("COPY needs a mode in octal")
        };
        let is_name = |name: &String| !name.is_empty() && !name.contains('=');
        let instruction = match kind.as_str() {
            _ if args.iter().any(|it| it.contains('\0')) => return Err("an argument has a NUL".into()),
            "RUN" => Instruction::Run { command: required(0)?, user: optional(1).map(user).transpose()? },
            "COPY" | "ADD" => Instruction::Copy {
                hash: files_hash.ok_or("COPY needs filesHash")?,
                source: plain_start(&required(0)?),
                destination: required(1)?,
                owner: optional(2).map(user).transpose()?,
                mode: optional(3).map(mode).transpose()?,
            },
            "ENV" | "ARG" if args.len() % 2 == 0 && args.iter().step_by(2).all(is_name) => {
                Instruction::Env(args.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())).collect())
            }
            "ENV" | "ARG" => return Err(format!("{kind} needs pairs of a name and a value")),
            "WORKDIR" => Instruction::Workdir(required(0)?),
            "USER" => Instruction::User(user(required(0)?)?),
            _ => return Err(format!("{kind:.40} is not a kind of step")),
        };
        let text = format!("{kind} {:.2000}", args.join(" ").trim_end());
        Ok(Self { text, instruction, force: force == Some(true) })
    }
}

impl Recipe {
    pub fn check(&self) -> crate::serve::Result<()> {
        let problem = if self.from_image.is_some() == self.from_template.is_some() {
            "a build needs either fromImage or fromTemplate".into()
        } else if self.steps.len() > MAX_STEPS {
            format!("a build has at most {MAX_STEPS} steps")
        } else {
            return self.from_image_registry.iter().try_for_each(Login::check);
        };
        Err(crate::serve::Error::bad_request(problem))
    }
}
