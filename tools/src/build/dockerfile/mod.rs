//! Splits a Dockerfile into instructions, each with its flags, its arguments and its here-documents.

pub mod words;

use anyhow::{Context, Result, bail, ensure};
use std::iter::Peekable;
use words::{first_word, unquote};

const MAX_INSTRUCTIONS: usize = 4096;

/// Each instruction, with the flags that are supported.
const KEYWORDS: [(&str, &[&str]); 18] = [
    ("ADD", &["checksum", "chmod", "chown", "exclude", "link", "unpack"]),
    ("ARG", &[]),
    ("CMD", &[]),
    ("COPY", &["chmod", "chown", "exclude", "from", "link", "parents"]),
    ("ENTRYPOINT", &[]),
    ("ENV", &[]),
    ("EXPOSE", &[]),
    ("FROM", &["platform"]),
    ("HEALTHCHECK", &["interval", "retries", "start-interval", "start-period", "timeout"]),
    ("LABEL", &[]),
    ("MAINTAINER", &[]),
    ("ONBUILD", &[]),
    ("RUN", &["mount", "network", "security"]),
    ("SHELL", &[]),
    ("STOPSIGNAL", &[]),
    ("USER", &[]),
    ("VOLUME", &[]),
    ("WORKDIR", &[]),
];

#[derive(Clone, Debug)]
pub struct Instruction {
    /// The line on which it starts.
    pub line: usize,
    /// As it was written, on one line, without here-documents.
    pub text: String,
    /// In capitals.
    pub keyword: &'static str,
    /// Names and values, without quotes. A flag with no value has `true`.
    pub flags: Vec<(String, String)>,
    /// What follows the flags.
    pub arguments: String,
    pub here_documents: Vec<HereDocument>,
    /// The file's escape character.
    pub escape: char,
}

#[derive(Clone, Debug)]
pub struct HereDocument {
    /// The word that announces it, such as `<<-"EOF"`.
    pub marker: String,
    pub name: String,
    /// Its lines as they were written.
    pub raw: String,
    pub strips_tabs: bool,
    pub expands: bool,
}

impl HereDocument {
    /// `None` if the word announces none.
    fn announced_by(word: &str) -> Option<Self> {
        let rest = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<")?;
        let (quoted, strips_tabs) = rest.strip_prefix('-').map_or((rest, false), |rest| (rest, true));
        let name =
            unquote(quoted.trim_start()).ok().filter(|name| !name.is_empty() && !name.contains('<'))?;
        Some(Self {
            marker: word.into(),
            name,
            raw: String::new(),
            strips_tabs,
            expands: !quoted.contains(['"', '\'']),
        })
    }

    fn ends_at(&self, line: &str) -> bool {
        self.name == if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }

    pub fn contents(&self) -> String {
        let lines = self.raw.split_inclusive('\n');
        lines.map(|line| if self.strips_tabs { line.trim_start_matches('\t') } else { line }).collect()
    }
}

type Lines<'a> = Peekable<std::iter::Zip<std::str::Lines<'a>, std::ops::RangeFrom<usize>>>;

impl Instruction {
    fn parse(text: &str, line: usize, escape: char) -> Result<Self> {
        let (word, mut rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let known = KEYWORDS.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(word));
        let &(keyword, supported) = known.with_context(|| format!("{word:.60} is not an instruction"))?;
        let mut flags = Vec::<(String, String)>::new();
        while let (word, after) = first_word(rest, '\\')
            && let Some(flag) = word.strip_prefix("--")
        {
            rest = after;
            let flag = unquote(flag)?;
            let (name, value) = flag.split_once('=').unwrap_or((&flag, "true"));
            if name.is_empty() {
                break;
            }
            ensure!(supported.contains(&name), "{keyword} --{name:.60} is not supported");
            ensure!(
                flag != name || ["link", "parents", "unpack"].contains(&name),
                "--{name} needs a value, after ="
            );
            ensure!(
                ["exclude", "mount"].contains(&name) || flags.iter().all(|(other, _)| other != name),
                "--{name} is given twice"
            );
            flags.push((name.into(), value.into()));
        }
        let arguments = rest.trim().to_string();
        ensure!(
            !arguments.is_empty() || ["CMD", "ENTRYPOINT"].contains(&keyword),
            "{keyword} needs an argument"
        );
        Ok(Self { line, text: text.into(), keyword, flags, arguments, here_documents: Vec::new(), escape })
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// The arguments, if they are a JSON array of strings.
    pub fn json(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.arguments).ok()
    }

    /// The arguments, and after them each here-document as a shell would read it.
    pub fn with_here_documents(&self) -> String {
        let documents = self.here_documents.iter().map(|it| format!("\n{}{}", it.raw, it.name));
        std::iter::once(self.arguments.clone()).chain(documents).collect()
    }

    fn read_here_documents(&mut self, lines: &mut Lines<'_>) -> Result<()> {
        let trigger = (self.keyword == "ONBUILD")
            .then(|| Self::parse(&self.arguments, self.line, self.escape))
            .transpose()?;
        let inner = trigger.as_ref().unwrap_or(self);
        if let Some(Self { keyword: keyword @ ("ONBUILD" | "FROM" | "MAINTAINER"), .. }) = trigger {
            bail!("ONBUILD cannot hold {keyword}");
        } else if !["RUN", "COPY", "ADD"].contains(&inner.keyword) || inner.json().is_some() {
            return Ok(());
        }
        let (words, mut documents): (Vec<_>, _) =
            (words::split(&inner.arguments, '\\').collect(), Vec::new());
        for (index, word) in words.iter().enumerate() {
            let spaced = || {
                let next = words.get(index + 1).filter(|_| word.ends_with("<<") || word.ends_with("<<-"))?;
                // Without an end, it is the shift in `$((1 << 2))`.
                HereDocument::announced_by(&format!("{word} {next}"))
                    .filter(|it| lines.clone().any(|(line, _)| it.ends_at(line)))
            };
            let Some(mut document) = HereDocument::announced_by(word).or_else(spaced) else { continue };
            loop {
                let (line, _) = lines
                    .next()
                    .with_context(|| format!("the here-document {} has no end", document.name))?;
                if document.ends_at(line) {
                    break;
                }
                document.raw.extend([line, "\n"]);
            }
            documents.push(document);
        }
        self.here_documents = documents;
        Ok(())
    }
}

/// Reads the parser directives, and returns the escape character.
fn directives(lines: &mut Lines<'_>) -> Result<char> {
    let mut escape = '\\';
    while let Some(&(line, number)) = lines.peek()
        && let Some((name, value)) = line.trim_start().strip_prefix('#').and_then(|it| it.split_once('='))
    {
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("escape", "\\") | ("check", _) => {}
            ("escape", "`") => escape = '`',
            ("escape", _) => bail!("line {number}: the escape character must be \\ or `"),
            ("syntax", frontend) => {
                let name =
                    frontend.split([':', '@']).next().unwrap_or_default().trim_end_matches("-upstream");
                ensure!(
                    name.ends_with("docker/dockerfile"),
                    "line {number}: only the syntax docker/dockerfile is supported"
                );
            }
            _ => break,
        }
        lines.next();
    }
    Ok(escape)
}

fn is_blank(line: &str) -> bool {
    line.trim_start().chars().next().is_none_or(|first| first == '#')
}

/// Joins a line and those that continue it.
fn joined<'a>(mut line: &'a str, lines: &mut Lines<'a>, escape: char) -> String {
    let mut text = String::new();
    while let Some(start) =
        line.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|it| !it.ends_with(escape))
    {
        text += start;
        line = lines.find(|(line, _)| !is_blank(line)).map_or("", |(line, _)| line);
    }
    (text + line).trim().into()
}

/// Refuses the forms of text that would be misread: UTF-16, and line ends of a carriage return alone.
pub fn check_text(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.contains(&0), "it has a NUL: save it as UTF-8");
    let text = bytes.trim_ascii_end();
    ensure!(
        text.contains(&b'\n') || !text.contains(&b'\r'),
        "its lines end in CR alone: save it with LF or CRLF"
    );
    Ok(())
}

/// An error starts with its line.
pub fn parse(bytes: &[u8]) -> Result<Vec<Instruction>> {
    check_text(bytes)?;
    // A comment may be in any encoding.
    let text = String::from_utf8_lossy(bytes);
    let is_damaged = |part: &str| matches!(text, std::borrow::Cow::Owned(_)) && part.contains('\u{fffd}');
    let mut lines = text.trim_start_matches('\u{feff}').lines().zip(1..).peekable();
    let (escape, mut instructions) = (directives(&mut lines)?, Vec::new());
    while let Some((first, line)) = lines.find(|(line, _)| !is_blank(line)) {
        ensure!(instructions.len() < MAX_INSTRUCTIONS, "it has more than {MAX_INSTRUCTIONS} instructions");
        let mut read = || {
            let mut instruction = Instruction::parse(&joined(first, &mut lines, escape), line, escape)?;
            instruction.read_here_documents(&mut lines)?;
            ensure!(
                !is_damaged(&instruction.text) && !is_damaged(&instruction.with_here_documents()),
                "it is not UTF-8"
            );
            Ok(instruction)
        };
        instructions.push(read().with_context(|| format!("line {line}"))?);
    }
    Ok(instructions)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "# syntax=docker/dockerfile:1\n\n  from a\nRUN --mount=\"a b\" --mount=c one \\  \n# comment\n\n  two \\\\\n\
        RUN cat >a <<A 3<<-'B' && echo '<<C' $((1 << 2))\n# $a \\\nA\n\tb\n\tB\nCOPY << D /d\nD\nCMD [\"<<E\"]";

    fn described(text: &str) -> Vec<String> {
        let describe = |it: &Instruction| {
            let documents: Vec<_> = it.here_documents.iter().map(|it| (it.contents(), it.expands)).collect();
            format!("{} {} {:?} {} {documents:?}", it.line, it.keyword, it.flags, it.arguments)
        };
        parse(text.as_bytes()).unwrap().iter().map(describe).collect()
    }

    #[test]
    fn lines_become_instructions() {
        let expected = [
            "3 FROM [] a []",
            r#"4 RUN [("mount", "a b"), ("mount", "c")] one   two \\ []"#,
            r##"8 RUN [] cat >a <<A 3<<-'B' && echo '<<C' $((1 << 2)) [("# $a \\\n", true), ("b\n", false)]"##,
            r#"13 COPY [] << D /d [("", true)]"#,
            r#"15 CMD [] ["<<E"] []"#,
        ];
        assert_eq!(described(SAMPLE), expected);
        assert_eq!(described(&format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"))), expected);
        assert_eq!(described("#escape = `\nRUN a\\\nRUN b`\nc"), [r"2 RUN [] a\ []", "3 RUN [] bc []"]);
        assert!(parse(b"# caf\xe9\nFROM a").is_ok());
    }

    #[test]
    fn an_error_has_its_line() {
        for (second, cause) in [
            (&b"FORM a"[..], "FORM is not an instruction"),
            (b"RUN --device=a b", "RUN --device is not supported"),
            (b"COPY --from a b c", "--from needs a value, after ="),
            (b"RUN <<A\nB", "the here-document A has no end"),
            (b"ONBUILD FROM a", "ONBUILD cannot hold FROM"),
            (b"USER", "USER needs an argument"),
            (b"RUN caf\xe9", "it is not UTF-8"),
        ] {
            assert_eq!(
                format!("{:#}", parse(&[b"FROM a\n", second].concat()).unwrap_err()),
                format!("line 2: {cause}")
            );
        }
    }
}
