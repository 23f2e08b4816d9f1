//! A stage's variables and configuration, and the instructions that only change those.

use crate::build::dockerfile::Instruction;
use crate::build::dockerfile::words::{self, Expander, Variables};
use crate::build::pattern::absolute;
use crate::policy::user::UserSpec;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};
use std::cell::Cell;
use std::rc::Rc;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What execve(2) takes by default.
const MAX_ENVIRONMENT: usize = 2 << 20;
const MAX_VARIABLES: usize = 4096;
/// Of all the text that a Dockerfile expands to. A short one can repeat a long value many times.
const MAX_EXPANDED: usize = 64 << 20;
const SIGNALS: &str = "ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR QUIT SEGV STKFLT STOP SYS \
    TERM TRAP TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ RTMIN RTMAX";

#[derive(Clone, Default)]
pub struct Scope {
    /// What `ENV` and `ARG` have set. The later one holds.
    pub variables: Variables,
    /// What `ENV` has set.
    environment: Variables,
    /// The image's `config`, but for `Env`.
    config: Map<String, Value>,
    pub author: Option<String>,
    /// Whether this stage has had a `CMD`.
    has_command: bool,
    /// How much text the whole Dockerfile has expanded to.
    expanded: Rc<Cell<usize>>,
}

fn strings(value: Option<&Value>) -> Vec<String> {
    value.and_then(Value::as_array).into_iter().flatten().filter_map(|it| Some(it.as_str()?.into())).collect()
}

impl Scope {
    /// A scope of the same Dockerfile that starts from an image's whole configuration.
    pub fn of_image(&self, image: &Value) -> Result<Self> {
        let mut config = image["config"].as_object().cloned().unwrap_or_default();
        // `Image` is the parent's id in what Docker's first builder made.
        config.retain(|key, value| !value.is_null() && key != "Image");
        let mut environment = Variables::default();
        let entries = strings(config.get("Env"));
        ensure!(entries.len() <= MAX_VARIABLES, "the image has more than {MAX_VARIABLES} variables");
        entries
            .iter()
            .filter_map(|it| it.split_once('='))
            .for_each(|(name, value)| environment.set(name, value));
        if environment.get("PATH").is_none() {
            environment.set("PATH", DEFAULT_PATH);
        }
        let author = image["author"].as_str().map(String::from);
        let (variables, expanded) = (environment.clone(), self.expanded.clone());
        Ok(Self { variables, environment, config, author, has_command: false, expanded })
    }

    /// Begins a stage on top of this one, and returns the `ONBUILD` instructions that it must start with.
    pub fn begin_stage(&mut self) -> Result<Vec<String>> {
        self.has_command = false;
        self.spend(self.config().to_string().len())?;
        Ok(strings(self.config.shift_remove("OnBuild").as_ref()))
    }

    /// Counts text that the plan keeps.
    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.expanded.set(self.expanded.get() + bytes);
        ensure!(self.expanded.get() <= MAX_EXPANDED, "the Dockerfile expands to more than 64 MiB");
        Ok(())
    }

    pub fn config(&self) -> Value {
        let mut config = self.config.clone();
        config.insert("Env".into(), self.environment.entries().into());
        config.into()
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.config.get(key)?.as_str().filter(|text| !text.is_empty())
    }

    pub fn directory(&self) -> String {
        absolute("/", self.text("WorkingDir").unwrap_or("/"))
    }

    pub fn user(&self) -> String {
        self.text("User").unwrap_or("0").into()
    }

    pub fn in_shell(&self, command: String) -> Vec<String> {
        let shell = Some(strings(self.config.get("Shell"))).filter(|shell| !shell.is_empty());
        [shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]), vec![command]].concat()
    }

    fn expand_with(&self, escape: char, has_quotes: bool, text: &str) -> Result<String> {
        let text = Expander { variables: Some(&self.variables), escape, has_quotes }.expand(text)?;
        self.spend(text.len()).map(|()| text)
    }

    pub fn expand(&self, instruction: &Instruction, word: &str) -> Result<String> {
        self.expand_with(instruction.escape, true, word)
    }

    pub fn expand_here_document(&self, text: &str) -> Result<String> {
        self.expand_with('\\', false, text)
    }

    pub fn flag(&self, instruction: &Instruction, name: &str) -> Result<Option<String>> {
        instruction.flag(name).map(|value| self.expand(instruction, value)).transpose()
    }

    fn set_variable(&mut self, name: &str, value: &str) -> Result<()> {
        ensure!(!name.is_empty() && !name.contains('='), "a variable needs a name, without =");
        self.variables.set(name, value);
        let size: usize = self.variables.0.iter().map(|(name, value)| name.len() + value.len()).sum();
        ensure!(self.variables.0.len() <= MAX_VARIABLES, "there are more than {MAX_VARIABLES} variables");
        ensure!(size <= MAX_ENVIRONMENT, "the variables take more than 2 MiB");
        Ok(())
    }

    /// `ARG`. A value comes from `given`, or else the default, or else `global`. Returns the names.
    pub fn declare(
        &mut self,
        instruction: &Instruction,
        given: &Variables,
        global: &Variables,
    ) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for word in words::split(&instruction.arguments, instruction.escape) {
            let (name, default) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let name = self.expand(instruction, name)?;
            let value = match (given.get(&name), default) {
                (None, Some(default)) => Some(self.expand(instruction, default)?),
                (value, _) => value.or(global.get(&name)).map(String::from),
            };
            value.iter().try_for_each(|value| self.set_variable(&name, value))?;
            names.push(name);
        }
        Ok(names)
    }

    /// The `name=value` pairs of `ENV` or `LABEL`, or its one `name value`.
    fn pairs(&self, instruction: &Instruction) -> Result<Vec<(String, String)>> {
        let (first, rest) = words::first_word(&instruction.arguments, instruction.escape);
        let pairs: Vec<_> = if first.contains('=') {
            let words = words::split(&instruction.arguments, instruction.escape);
            words
                .map(|word| word.split_once('=').with_context(|| format!("{word} is not name=value")))
                .collect::<Result<_>>()?
        } else {
            ensure!(!rest.is_empty(), "{first} needs a value");
            vec![(first, rest)]
        };
        pairs
            .into_iter()
            .map(|(name, value)| Ok((self.expand(instruction, name)?, self.expand(instruction, value)?)))
            .collect()
    }

    /// Adds to `Labels`, `Volumes` or `ExposedPorts`.
    pub fn insert(&mut self, map: &str, key: &str, value: Value) {
        let map = self.config.entry(map).or_insert(Value::Null);
        if !map.is_object() {
            *map = json!({});
        }
        map[key] = value;
    }

    fn command(&self, instruction: &Instruction) -> Vec<String> {
        instruction.json().unwrap_or_else(|| match instruction.arguments.as_str() {
            "" => Vec::new(),
            command => self.in_shell(command.into()),
        })
    }

    /// Applies any instruction but `FROM`, `ARG`, `RUN`, `COPY` and `ADD`.
    pub fn apply(&mut self, instruction: &Instruction) -> Result<()> {
        let expanded = || self.expand(instruction, &instruction.arguments);
        let (key, value) = match instruction.keyword {
            "CMD" => {
                self.has_command = true;
                ("Cmd", self.command(instruction).into())
            }
            "ENTRYPOINT" => {
                if !self.has_command {
                    self.config.shift_remove("Cmd");
                }
                ("Entrypoint", self.command(instruction).into())
            }
            "HEALTHCHECK" => ("Healthcheck", health_check(instruction)?),
            "ONBUILD" => (
                "OnBuild",
                [strings(self.config.get("OnBuild")), vec![instruction.with_here_documents()]]
                    .concat()
                    .into(),
            ),
            "SHELL" => (
                "Shell",
                instruction
                    .json()
                    .filter(|it| !it.is_empty())
                    .context("SHELL needs a JSON array of strings")?
                    .into(),
            ),
            "STOPSIGNAL" => ("StopSignal", checked_signal(expanded()?)?.into()),
            "USER" => (
                "User",
                Some(expanded()?)
                    .map(|it| if it.is_empty() { Ok(it) } else { checked_user(it) })
                    .transpose()?
                    .into(),
            ),
            "WORKDIR" => ("WorkingDir", absolute(&self.directory(), &expanded()?).into()),
            _ => return self.accumulate(instruction),
        };
        self.config.insert(key.into(), value);
        Ok(())
    }

    fn accumulate(&mut self, instruction: &Instruction) -> Result<()> {
        match instruction.keyword {
            "ENV" => {
                for (name, value) in self.pairs(instruction)? {
                    self.set_variable(&name, &value)?;
                    self.environment.set(&name, &value);
                }
            }
            "LABEL" => {
                for (name, value) in self.pairs(instruction)? {
                    ensure!(!name.is_empty(), "a label needs a name");
                    self.insert("Labels", &name, value.into());
                }
            }
            "EXPOSE" => {
                for word in self.expand(instruction, &instruction.arguments)?.split_whitespace() {
                    let ports =
                        ports(word).with_context(|| format!("{word} is not a port, such as 80 or 53/udp"))?;
                    for port in ports {
                        self.spend(port.len())?;
                        self.insert("ExposedPorts", &port, json!({}));
                    }
                }
            }
            "VOLUME" => {
                for word in instruction
                    .json()
                    .unwrap_or_else(|| instruction.arguments.split_whitespace().map(String::from).collect())
                {
                    let path = self.expand(instruction, word.trim())?;
                    ensure!(!path.is_empty(), "a volume needs a path");
                    self.insert("Volumes", &path, json!({}));
                }
            }
            "MAINTAINER" => self.author = Some(instruction.arguments.clone()),
            keyword => bail!("{keyword} cannot be used here"),
        }
        Ok(())
    }
}

pub fn checked_user(text: String) -> Result<String> {
    text.parse::<UserSpec>().map_err(|error| anyhow!("{text}: {error}"))?;
    Ok(text)
}

fn checked_signal(text: String) -> Result<String> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let is_offset = |it: &str| it.parse::<u8>().is_ok_and(|offset| offset <= 30);
    let is_known = SIGNALS.split_whitespace().any(|known| known == name)
        || name.strip_prefix("RTMIN+").or(name.strip_prefix("RTMAX-")).is_some_and(is_offset)
        || text.parse().is_ok_and(|number: u8| (1..=64).contains(&number));
    ensure!(is_known, "{text} is not a signal");
    Ok(text)
}

/// `[HOST:]PORT[-PORT][/PROTOCOL]`, of which the host's part means nothing in an image.
fn ports(word: &str) -> Option<impl Iterator<Item = String>> {
    let word = word.rsplit(':').next()?;
    let (range, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    let protocol = ["tcp", "udp", "sctp"].into_iter().find(|known| known.eq_ignore_ascii_case(protocol))?;
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let range = first.parse::<u16>().ok()?..=last.parse().ok()?;
    (!range.is_empty()).then(|| range.map(move |port| format!("{port}/{protocol}")))
}

fn health_check(instruction: &Instruction) -> Result<Value> {
    let (kind, command) = words::first_word(&instruction.arguments, instruction.escape);
    let test = match (kind.to_ascii_uppercase().as_str(), serde_json::from_str::<Vec<String>>(command)) {
        ("NONE", _) if command.is_empty() => json!(["NONE"]),
        ("CMD", Ok(words)) if !words.is_empty() => [vec!["CMD".into()], words].concat().into(),
        ("CMD", Err(_)) if !command.is_empty() => json!(["CMD-SHELL", command]),
        _ => bail!("HEALTHCHECK needs NONE, or CMD and a command"),
    };
    let mut check = json!({"Test": test});
    for (flag, key) in [
        ("interval", "Interval"),
        ("timeout", "Timeout"),
        ("start-period", "StartPeriod"),
        ("start-interval", "StartInterval"),
    ] {
        let Some(text) = instruction.flag(flag) else { continue };
        let nanos = humantime::parse_duration(text).ok().and_then(|time| i64::try_from(time.as_nanos()).ok());
        check[key] = nanos.with_context(|| format!("--{flag} needs a time, such as 30s"))?.into();
    }
    if let Some(text) = instruction.flag("retries") {
        check["Retries"] = text.parse::<u32>().ok().context("--retries needs a number")?.into();
    }
    Ok(check)
}
