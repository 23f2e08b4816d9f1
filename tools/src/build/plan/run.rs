//! The arguments of `RUN`.

use super::copy::boolean;
use super::scope::Scope;
use super::step::{Cache, Mount, MountKind, Origin, Run};
use crate::build::dockerfile::Instruction;
use crate::build::pattern::absolute;
use crate::policy::values;
use anyhow::{Context, Result, anyhow, bail, ensure};

/// Finds the stage or the image that a name stands for.
pub type Finder<'a> = &'a mut dyn FnMut(&str) -> Result<Origin>;

/// The options of one `--mount`. Each is taken out as it is used.
struct Options(Vec<(String, String)>);

impl Options {
    fn take(&mut self, names: &[&str]) -> Option<String> {
        self.0.extract_if(.., |(name, _)| names.contains(&name.as_str())).last().map(|(_, value)| value)
    }

    fn number(&mut self, name: &str, radix: u32, default: u32, most: u32) -> Result<u32> {
        let number = self.take(&[name]).map_or(Some(default), |text| u32::from_str_radix(&text, radix).ok());
        number.filter(|number| *number <= most).with_context(|| format!("{name} is not a valid number"))
    }

    fn cache(&mut self, target: &str) -> Result<Cache> {
        let is_locked = match self.take(&["sharing"]).as_deref() {
            None | Some("shared" | "private") => false,
            Some("locked") => true,
            Some(_) => bail!("sharing must be shared, private or locked"),
        };
        Ok(Cache {
            id: self.take(&["id"]).filter(|id| !id.is_empty()).unwrap_or(target.into()),
            is_locked,
            mode: self.number("mode", 8, 0o755, 0o7777)?,
            uid: self.number("uid", 10, 0, u32::MAX - 1)?,
            gid: self.number("gid", 10, 0, u32::MAX - 1)?,
        })
    }
}

fn mount(scope: &Scope, instruction: &Instruction, text: &str, find: Finder<'_>) -> Result<Mount> {
    let option = |option: &str| {
        let (name, value) = option.split_once('=').unwrap_or((option, "true"));
        Ok((name.to_ascii_lowercase(), scope.expand(instruction, value)?))
    };
    let mut options = Options(text.split(',').map(option).collect::<Result<_>>()?);
    let name = options.take(&["type"]).unwrap_or("bind".into());
    ensure!(name != "secret", "type=secret is not supported: pass --secret NAME@HOST, and use the variable");
    ensure!(["bind", "cache", "tmpfs"].contains(&name.as_str()), "type={name} is not supported");
    let target = options
        .take(&["target", "dst", "destination"])
        .filter(|it| !it.is_empty())
        .context("it needs a target")?;
    let target = absolute(&scope.directory(), &target);
    ensure!(target != "/", "the target cannot be /");
    let kind = match name.as_str() {
        "cache" => MountKind::Cache(options.cache(&target)?),
        "tmpfs" => {
            let size = options.take(&["size"]).map(|size| values::parse_size(&size)).transpose();
            MountKind::Tmpfs { size: size.map_err(|error| anyhow!("size: {error}"))?.unwrap_or(0) }
        }
        _ => MountKind::Bind {
            origin: options.take(&["from"]).map(|name| find(&name)).transpose()?.unwrap_or_default(),
            source: absolute("/", &options.take(&["source", "src"]).unwrap_or_default()),
        },
    };
    let mut switch =
        |names: [&str; 2]| options.take(&names).map(|value| boolean(names[0], &value)).transpose();
    let (is_read_only, is_writable) = (switch(["ro", "readonly"])?, switch(["rw", "readwrite"])?);
    if let Some((option, _)) = options.0.first() {
        bail!("{option} is not supported with type={name}");
    }
    Ok(Mount {
        target,
        is_read_only: is_read_only.or(is_writable.map(|it| !it)).unwrap_or(name == "bind"),
        kind,
    })
}

pub fn plan(scope: &Scope, instruction: &Instruction, find: Finder<'_>) -> Result<Run> {
    let security = instruction.flag("security").unwrap_or("sandbox");
    ensure!(security == "sandbox", "RUN --security={security} is not supported");
    let network = instruction.flag("network").unwrap_or("default");
    ensure!(
        ["default", "none"].contains(&network),
        "RUN --network={network} is not supported: the flags of the build decide"
    );
    let mounts = instruction.flags.iter().filter(|(name, _)| name == "mount");
    let mounts = mounts.map(|(_, text)| mount(scope, instruction, text, find).context("--mount"));
    let mut mounts = mounts.collect::<Result<Vec<_>>>()?;
    // A directory must be mounted before what is below it.
    mounts.sort_by(|a, b| a.target.cmp(&b.target));
    let arguments = match (instruction.json(), &instruction.here_documents[..]) {
        (Some(arguments), _) => arguments,
        (_, [only]) if only.marker == instruction.arguments && only.contents().starts_with("#!") => {
            let target = "/dev/pipes/script".to_string();
            mounts.push(Mount {
                target: target.clone(),
                is_read_only: true,
                kind: MountKind::Script(only.contents()),
            });
            scope.in_shell(target)
        }
        (_, [only]) if only.marker == instruction.arguments => scope.in_shell(only.contents()),
        _ => scope.in_shell(instruction.with_here_documents()),
    };
    ensure!(!arguments.is_empty(), "RUN needs a command");
    let (environment, directory, user) = (scope.variables.entries(), scope.directory(), scope.user());
    Ok(Run { arguments, environment, directory, user, has_network: network == "default", mounts })
}
