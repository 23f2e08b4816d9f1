//! Heuristics that tell a generated key from ordinary words.

const MIN_LENGTH: usize = 20;
const MIN_HEX_LENGTH: usize = 32;
/// The lengths of git's object ids. Such a word keeps as many leading digits as git shows.
const ID_LENGTHS: [usize; 2] = [40, 64];
const SHORT_ID: usize = 7;

/// Whether the text switches between capitals, small letters and digits more often than names do.
fn is_random(text: &str, percent: usize) -> bool {
    let class = |byte: u8| (byte.is_ascii_uppercase(), byte.is_ascii_digit());
    let pairs = text.as_bytes().windows(2).filter(|pair| pair.iter().all(u8::is_ascii_alphanumeric));
    // A capital before a small letter is usually just the start of a word.
    let is_change = |pair: &&[u8]| {
        class(pair[0]) != class(pair[1]) && !(pair[0].is_ascii_uppercase() && pair[1].is_ascii_lowercase())
    };
    text.len() >= MIN_LENGTH && pairs.filter(is_change).count() * 100 >= text.len() * percent
}

fn is_hex(text: &str) -> bool {
    let digits = || text.bytes().filter(|byte| *byte != b'-');
    digits().all(|byte| byte.is_ascii_hexdigit()) && digits().count() >= MIN_HEX_LENGTH
}

/// Has `change` replace each run of letters, digits and `others`.
fn map_runs(text: &str, others: &str, change: impl Fn(&str) -> String) -> String {
    let is_gap = |it: char| !it.is_ascii_alphanumeric() && !others.contains(it);
    let change = |piece: &str| {
        let run = piece.trim_end_matches(is_gap);
        change(run) + &piece[run.len()..]
    };
    text.split_inclusive(is_gap).map(change).collect()
}

/// Replaces each word that looks like a key with `mark`.
pub fn without_keys(text: &str, mark: &str) -> String {
    let word = |word: &str| match word.len() {
        length if is_hex(word) && ID_LENGTHS.contains(&length) => format!("{}{mark}", &word[..SHORT_ID]),
        _ if is_hex(word) || is_random(word, 22) => mark.into(),
        _ => word.into(),
    };
    // Base64 and UUIDs have punctuation within.
    map_runs(text, "+/_-", |run| {
        let has_both_cases = run.contains(char::is_uppercase) && run.contains(char::is_lowercase);
        let is_key = run.contains('-') && is_hex(run) || has_both_cases && is_random(run, 28);
        if is_key { mark.into() } else { map_runs(run, "", word) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_go_and_names_stay() {
        for (text, shown) in [
            ("-k=q7Lm2ZxP0aVt9RbK4wYe1NcD,x", "-k=#,x"),
            ("u8Jd/K2mQ+x9Lp4Zr7Tb/Vn1Wc6Ys3Hf0Ga5EkXo", "#"),
            ("/hooks/9c1185a5c5e9fc54612808977ee8f548", "/hooks/#"),
            ("3f2504e0-4f89-41d3-9a0c-0305e82c3301", "#"),
            ("5d0c1e7a9b32c5e9fc54612808977ee8f5489c11", "5d0c1e7#"),
        ] {
            assert_eq!(without_keys(text, "#"), shown);
        }
        for name in [
            "/usr/lib/gcc/x86_64-linux-gnu/12/cc1",
            "src/main/java/AbstractSingletonProxyFactoryBean.java",
            "target/debug/deps/libserde-1949cf8c6b5b557f.rlib",
            "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON é",
        ] {
            assert_eq!(without_keys(name, "#"), name);
        }
    }
}
