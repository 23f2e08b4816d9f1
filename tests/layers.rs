//! Checks that the top-level modules of each crate depend on each other in one direction.
//!
//! A crate's root declares its modules lowest first, and a module may name only those declared before it. An inherent
//! `impl` must be in the module that defines its type, since callers of its methods name nothing.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use syn::visit::Visit;

const ROOTS: &[&str] = &[
    "abi/src/lib.rs",
    "gofer/protocol/src/lib.rs",
    "gofer/src/lib.rs",
    "platform/src/lib.rs",
    "sentry/src/lib.rs",
    "tools/client/src/lib.rs",
    "tools/shim/src/main.rs",
    "tools/src/lib.rs",
];

/// What one source file says about other modules.
#[derive(Default)]
struct Mentions {
    /// The first segment below the crate's root of each path, with its line.
    paths: Vec<(String, usize)>,
    types: HashSet<String>,
    inherent_impls: Vec<(String, usize)>,
}

impl Mentions {
    /// `depth` is how many `super`s lead from the file to the crate's root.
    fn of(source: &str, depth: usize) -> Self {
        let mut mentions = Self::default();
        mentions.visit_file(&syn::parse_file(source).unwrap());
        mentions.find_paths(source.parse().unwrap(), depth);
        mentions
    }

    /// Goes by tokens, so that it sees into macros.
    fn find_paths(&mut self, stream: TokenStream, depth: usize) {
        let tokens: Vec<_> = stream.into_iter().collect();
        for (at, token) in tokens.iter().enumerate() {
            match token {
                TokenTree::Group(group) => {
                    let is_module = at >= 2 && is_word(&tokens[at - 2], "mod");
                    self.find_paths(group.stream(), depth + usize::from(is_module));
                }
                _ if at > 0 && ["struct", "enum"].iter().any(|word| is_word(&tokens[at - 1], word)) => {
                    self.types.insert(token.to_string());
                }
                _ if at > 0 && is_colon(&tokens[at - 1]) && at > 1 && is_colon(&tokens[at - 2]) => {}
                _ if is_word(token, "crate") || is_word(token, "super") => self.follow(&tokens[at..], depth),
                _ => {}
            }
        }
    }

    /// Follows a path, or each branch of a `use` tree, from a module at `depth`.
    fn follow(&mut self, path: &[TokenTree], depth: usize) {
        match path {
            [first, colon, _, rest @ ..] if is_word(first, "crate") && is_colon(colon) => {
                self.follow(rest, 0)
            }
            [first, colon, _, rest @ ..] if is_word(first, "super") && is_colon(colon) => {
                self.follow(rest, depth.saturating_sub(1));
            }
            [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
                let tokens: Vec<_> = group.stream().into_iter().collect();
                tokens.split(|token| token.to_string() == ",").for_each(|branch| self.follow(branch, depth));
            }
            // An exported macro is named from the root, wherever it is defined.
            [_, TokenTree::Punct(bang), ..] if bang.as_char() == '!' => {}
            [name, ..] if depth == 0 => self.paths.push((name.to_string(), name.span().start().line)),
            _ => {}
        }
    }
}

impl Visit<'_> for Mentions {
    fn visit_item_impl(&mut self, item: &syn::ItemImpl) {
        if let (None, syn::Type::Path(syn::TypePath { path, .. })) = (&item.trait_, &*item.self_ty) {
            let name = &path.segments.last().unwrap().ident;
            self.inherent_impls.push((name.to_string(), name.span().start().line));
        }
    }
}

fn is_word(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(ident) if ident == word)
}

fn is_colon(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == ':')
}

/// The files of the module at `stem`, each with its depth below the crate's root.
fn files_of(stem: &Path, depth: usize) -> Vec<(PathBuf, usize)> {
    let own = [stem.with_extension("rs"), stem.join("mod.rs")];
    let mut files: Vec<_> = own.into_iter().filter(|path| path.is_file()).map(|path| (path, depth)).collect();
    let below =
        fs::read_dir(stem).into_iter().flatten().map(|entry| entry.unwrap().path().with_extension(""));
    for child in below.filter(|child| !child.ends_with("mod")).collect::<HashSet<_>>() {
        files.extend(files_of(&child, depth + 1));
    }
    files
}

/// The names that a `use` tree brings in.
fn leaves(tree: &syn::UseTree) -> Vec<String> {
    match tree {
        syn::UseTree::Path(path) => leaves(&path.tree),
        syn::UseTree::Name(name) => vec![name.ident.to_string()],
        syn::UseTree::Rename(rename) => vec![rename.rename.to_string()],
        syn::UseTree::Group(group) => group.items.iter().flat_map(leaves).collect(),
        syn::UseTree::Glob(_) => Vec::new(),
    }
}

fn violations(root: &Path) -> Vec<String> {
    let items = syn::parse_file(&fs::read_to_string(root).unwrap()).unwrap().items;
    let mut modules = Vec::new();
    for item in &items {
        if let syn::Item::Mod(syn::ItemMod { ident, content: None, .. }) = item {
            modules.push(ident.to_string());
        }
    }
    assert!(!modules.is_empty(), "{} declares no module", root.display());

    // A re-export is in the layer that it comes from, and another crate is below all. The root's own items are above all.
    let mut layers: HashMap<_, _> = modules.iter().cloned().zip(0..).collect();
    for item in &items {
        if let syn::Item::Use(syn::ItemUse { tree, .. }) = item {
            let layer = match tree {
                syn::UseTree::Path(path) => layers.get(&path.ident.to_string()).copied().unwrap_or(0),
                _ => 0,
            };
            layers.extend(leaves(tree).into_iter().map(|name| (name, layer)));
        }
    }

    let mut sources = Vec::new();
    for (layer, module) in modules.iter().enumerate() {
        for (file, depth) in files_of(&root.with_file_name(module), 1) {
            sources.push((layer, Mentions::of(&fs::read_to_string(&file).unwrap(), depth), file));
        }
    }
    let defines =
        |layer, name| sources.iter().any(|(at, other, _)| *at == layer && other.types.contains(name));
    let mut found = Vec::new();
    for (layer, mentions, file) in &sources {
        let (module, file) = (&modules[*layer], file.display());
        for (name, line) in &mentions.paths {
            if layers.get(name).is_none_or(|other| other > layer) {
                found.push(format!("{file}:{line}: `{module}` names `{name}`, which is above it"));
            }
        }
        for (name, line) in &mentions.inherent_impls {
            if !defines(*layer, name) {
                found.push(format!(
                    "{file}:{line}: `{module}` adds methods to `{name}`, which it does not define"
                ));
            }
        }
    }
    found.sort();
    found
}

#[test]
fn every_module_names_only_those_below_it() {
    let found: Vec<_> = ROOTS.iter().flat_map(|root| violations(Path::new(root))).collect();
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn each_way_to_reach_upwards_is_found() {
    let count = |low: &str| {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::create_dir(path("low")).unwrap();
        fs::write(path("lib.rs"), "mod base; mod low; mod high; pub use high::High; struct Root;").unwrap();
        fs::write(path("base.rs"), "").unwrap();
        fs::write(path("low/mod.rs"), "mod inner; struct Low;").unwrap();
        fs::write(path("low/inner.rs"), low).unwrap();
        fs::write(path("high.rs"), "use crate::low::Low; pub struct High;").unwrap();
        violations(&path("lib.rs")).len()
    };
    for upwards in [
        "use crate::high::High;",
        "use crate::{base, high::High};",
        "use crate::High;",
        "use crate::Root;",
        "use crate::*;",
        "use super::super::high;",
        "use super::{Low, super::high};",
        "fn f() { print!(\"{}\", crate::high::NAME) }",
        "mod tests { use super::super::super::high; }",
        "impl High {}",
    ] {
        assert_eq!(count(upwards), 1, "{upwards}");
    }
    for downwards in
        ["use crate::base::high;", "use super::high;", "mod a { use super::super::high; }", "impl Low {}"]
    {
        assert_eq!(count(downwards), 0, "{downwards}");
    }
    assert_eq!(count("pub(crate) fn f() {} pub(super) fn g() {}"), 0);
}
