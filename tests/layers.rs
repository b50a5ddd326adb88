//! The modules of `src/` form layers, and each imports only from the layers below its own. So there is no cycle.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// From top to bottom, as in `docs/architecture.md`. Modules in one layer do not import each other.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["chaos"],
    &["local"],
    &["setup"],
    &["node"],
    &["native", "kafka", "http"],
    &["mirror"],
    &["broker"],
    &["groups", "transactions"],
    &["coordinator"],
    &["replica"],
    &["controller", "access"],
    &["replication"],
    &["metadata", "metrics", "log_levels"],
];

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|end| end == "rs").then(|| path.to_owned())),
    }
}

/// Each file of each module, by its path below `src/`, with its code and without its comments.
fn sources() -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |path: PathBuf| {
        let text = std::fs::read_to_string(&path).unwrap();
        let code: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
        (path.strip_prefix(&root).unwrap().to_owned(), code.join("\n"))
    };
    let mut files = rust_files(&root);
    files.retain(|path| *path != root.join("lib.rs") && *path != root.join("main.rs"));
    files.into_iter().map(read).collect()
}

fn module_of(path: &Path) -> &str {
    path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs")
}

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

#[test]
fn each_module_imports_only_from_the_layers_below_it() {
    let through_crate = Regex::new(r"\bcrate::(\w+|\{[^;]*)").unwrap();
    let word = Regex::new(r"\w+").unwrap();
    let mut modules = BTreeSet::new();
    for (path, code) in sources() {
        let module = module_of(&path);
        let own_layer = layer_of(module).unwrap_or_else(|| panic!("{module} is in no layer"));
        modules.insert(module.to_owned());
        for found in through_crate.captures_iter(&code) {
            for imported in word.find_iter(&found[1]).map(|name| name.as_str()).filter(|&name| name != module) {
                assert!(layer_of(imported).is_none_or(|layer| layer > own_layer), "{path:?} imports {imported}");
            }
        }
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        let to_root = Regex::new(&format!(r"(?m)^use (super::){{{depth}}}")).unwrap();
        assert!(!to_root.is_match(&code), "{path:?} reaches another module through `super`; use `crate`");
    }
    assert_eq!(modules, LAYERS.concat().into_iter().map(String::from).collect());
}

#[test]
fn released_requests_are_used_only_where_they_are_sent_or_received() {
    let wire =
        Regex::new(r"abreast_net::(\{[^;]*)?\b(api|admin|groups)\b(::(OFFSETS_TOPIC|CONSUMER|partition_for_group);)?")
            .unwrap();
    let edges =
        ["cli", "native", "controller/wire.rs", "controller/voter.rs", "controller/actor.rs", "controller/client"];
    let users = sources().into_iter().filter(|(_, code)| wire.captures_iter(code).any(|found| found.get(3).is_none()));
    let (at_edges, inside): (Vec<_>, Vec<_>) =
        users.map(|(path, _)| path).partition(|path| edges.iter().any(|edge| path.starts_with(edge)));
    assert!(!at_edges.is_empty() && inside.is_empty(), "{inside:?} should use the broker's own types");
}
