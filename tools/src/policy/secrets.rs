//! Heuristics that recognise a secret by its name or its value.

/// A name is a secret's if one of its words ends in one of these.
const WORDS: [&str; 8] = ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "_KEY", "APIKEY", "_PAT"];
const PREFIXES: [&str; 7] = ["sk-", "ghp_", "gho_", "github_pat_", "glpat-", "xoxb-", "AKIA"];
const MIN_TOKEN_LENGTH: usize = 16;

/// `name` is that of a variable, an option or a header.
pub fn is_secret_name(name: &str) -> bool {
    let name = format!("_{}_", name.to_uppercase().replace('-', "_"));
    WORDS.iter().any(|word| name.contains(&format!("{word}_")))
}

pub fn has_secret_prefix(value: &str) -> bool {
    value.len() >= MIN_TOKEN_LENGTH && PREFIXES.iter().any(|prefix| value.starts_with(prefix))
}

pub fn looks_secret(name: &str, value: &str) -> bool {
    let login = value.split_once("://").and_then(|(_, rest)| rest.split_once('@'));
    is_secret_name(name) || has_secret_prefix(value) || login.is_some_and(|(login, _)| login.contains(':'))
}
