//! `#!` lines.

use super::{Failure, malformed};

type Line<'a> = (&'a [u8], Option<&'a [u8]>);

/// The interpreter and its one optional argument; `None` if the file is no script.
/// `head` is the start of the file, padded with zeros.
pub fn parse(head: &[u8]) -> Result<Option<Line<'_>>, Failure> {
    let Some(rest) = head.strip_prefix(b"#!") else { return Ok(None) };
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let trim = |text: &'_ [u8]| {
        text.iter().position(|byte| !is_blank(byte)).unwrap_or(0)
            ..text.iter().rposition(|byte| !is_blank(byte)).map_or(0, |last| last + 1)
    };
    let end = rest.iter().position(|byte| matches!(byte, b'\n' | 0));
    let line = &rest[..end.unwrap_or(rest.len().saturating_sub(1))];
    let text = &line[trim(line)];
    let (interpreter, option) = text.split_at(text.iter().position(is_blank).unwrap_or(text.len()));
    if interpreter.is_empty() {
        return Err(malformed("its #! line names no interpreter"));
    }
    // An argument may be cut short, but not the interpreter's name.
    if end.is_none() && option.is_empty() && !line.last().is_some_and(is_blank) {
        return Err(malformed("its #! line is too long"));
    }
    Ok(Some((interpreter, Some(&option[trim(option)]).filter(|option| !option.is_empty()))))
}

#[cfg(test)]
mod tests {
    fn parse(text: &str) -> Option<(String, Option<String>)> {
        let mut head = text.as_bytes().to_vec();
        head.resize(super::super::HEAD_SIZE, 0);
        let (interpreter, option) = super::parse(&head).ok()??;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Some((text(interpreter), option.map(text)))
    }

    #[test]
    fn all_that_follows_the_interpreter_is_one_argument() {
        assert_eq!(parse("#! /bin/env \t a b \nrest"), Some(("/bin/env".into(), Some("a b".into()))));
        assert_eq!(parse("#!/bin/sh"), Some(("/bin/sh".into(), None)));
        assert_eq!(parse("#!/bin/sh\r\n"), Some(("/bin/sh\r".into(), None)));
    }

    #[test]
    fn a_missing_or_cut_interpreter_is_refused() {
        assert_eq!(parse("#!  \n/bin/sh"), None);
        assert_eq!(parse(&format!("#!/{}", "a".repeat(300))), None);
        assert_eq!(
            parse(&format!("#!/bin/sh {}", "a".repeat(300))),
            Some(("/bin/sh".into(), Some("a".repeat(245))))
        );
    }
}
