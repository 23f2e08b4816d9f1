//! What differs between languages: how a kernel starts, and how its variables are set.

use crate::serve::{Error, Result};
use crate::text::shell_quote;
use client::Files;
use serde::Deserialize;
use serde_json::json;
use std::collections::BTreeMap;

pub const PYTHON: &str = "python";
const KERNEL_DIRECTORIES: [&str; 2] = ["/usr/local/share/jupyter/kernels", "/usr/share/jupyter/kernels"];
const MAX_SPEC_SIZE: u64 = 64 << 10;

/// A kernelspec's `kernel.json`.
#[derive(Deserialize)]
pub struct KernelSpec {
    pub argv: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
}

pub fn normalize(given: Option<&str>) -> Result<String> {
    let name = given.unwrap_or_default().trim().to_ascii_lowercase();
    match name.as_str() {
        "" => Ok(PYTHON.into()),
        "js" => Ok("javascript".into()),
        "ts" => Ok("typescript".into()),
        _ if name.len() <= 64
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_+".contains(&it)) =>
        {
            Ok(name)
        }
        _ => Err(Error::bad_request(format!("{name:.64} is not the name of a language"))),
    }
}

/// It blocks.
pub fn kernel_spec(files: Files, language: &str) -> Result<KernelSpec> {
    let name = match language {
        PYTHON => {
            let argv = ["python3", "-c", include_str!("kernel.py"), "{connection_file}"];
            return Ok(KernelSpec { argv: argv.map(String::from).into(), env: Default::default() });
        }
        "r" => "ir",
        name => name,
    };
    for path in KERNEL_DIRECTORIES.map(|directory| format!("{directory}/{name}/kernel.json")) {
        let mut bytes = Vec::new();
        match files.read(&path, 0..MAX_SPEC_SIZE, &mut bytes) {
            Err(error) if error.errno == Some(libc::ENOENT) => continue,
            read => read?,
        };
        return serde_json::from_slice(&bytes)
            .map_err(|error| Error::bad_request(format!("{path}: {error}")));
    }
    Err(Error::bad_request(format!(
        "the template has no Jupyter kernel for {language}, in {}",
        KERNEL_DIRECTORIES[0]
    )))
}

/// Code that sets variables of the kernel's environment, and code that gives them their old values again.
pub fn set_variables(language: &str, variables: &BTreeMap<String, String>) -> Result<[String; 2]> {
    let is_invalid = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    if let Some((name, _)) = variables.iter().find(is_invalid) {
        return Err(Error::bad_request(format!("{name:.64} is not a valid variable")));
    }
    Ok(match language {
        _ if variables.is_empty() => Default::default(),
        // An object of strings in JSON is a dict in Python.
        PYTHON => [
            format!("get_ipython().set_variables({})", json!(variables)),
            "get_ipython().restore_variables()".into(),
        ],
        "bash" => {
            let quoted = |text: &String| shell_quote(text.as_bytes());
            let names = String::from_iter(variables.keys().map(|name| format!(" {}", quoted(name))));
            let pairs = String::from_iter(
                variables.iter().map(|(name, value)| format!(" {}={}", quoted(name), quoted(value))),
            );
            [
                format!("_old_variables=$(declare -p --{names} 2>/dev/null); export --{pairs}"),
                format!("unset -v --{names}; eval \"$_old_variables\"; unset _old_variables"),
            ]
        }
        _ => return Err(Error::not_implemented(&format!("variables for one cell in {language}"))),
    })
}
