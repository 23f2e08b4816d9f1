//! What must hold of a policy file, whatever it holds. The fuzzer and the seeded test both call this.

use crate::policy::Policy;
use std::path::Path;

/// Checks that an error's offset is within the file, that paths come out absolute and that patterns can be matched.
/// Returns whether the file was accepted.
pub fn policy(file: &[u8]) -> bool {
    let text = String::from_utf8_lossy(file);
    let policy = match Policy::parse(&text, "/directory".as_ref(), &|_| None) {
        Ok(policy) => policy,
        Err((at, message)) => {
            assert!(at <= text.len() && !message.is_empty());
            return false;
        }
    };
    assert!(
        policy.shares().map(|(share, _)| &share.source).chain(&policy.workspace).all(|it| it.is_absolute())
    );
    let rule = |glob: &crate::policy::values::Glob| gofer::rules::PathRule {
        effect: gofer::rules::Effect::Hide,
        pattern: glob.pattern.below("/directory".as_ref()),
        label: String::new(),
    };
    let rules = gofer::rules::PathRules(policy.hide.iter().chain(&policy.protect).map(rule).collect());
    rules.locate(Path::new("/directory/a/.env"), abi::file::FileKind::Regular);
    true
}

#[cfg(test)]
#[path = "../../../tests/e2e/mutation.rs"]
mod mutation;

#[test]
fn a_damaged_policy_is_read_or_refused() {
    mutation::check(policy, &mutation::samples("policy"));
}
