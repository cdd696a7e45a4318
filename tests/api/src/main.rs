//! `list-api JSON_DIR OUT_DIR` writes each published crate's public API to `OUT_DIR/CRATE.txt`.

use std::collections::HashSet;
use std::error::Error;
use std::path::Path;
use std::{env, fs};

use public_api::PublicItem;
use rustdoc_types::{Crate, GenericParamDef, GenericParamDefKind, ItemEnum, Type};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The crates of which everything is permanent.
const WHOLE: [&str; 3] = ["tower_bulkhead", "tower_redis_ratelimit", "tower_request_key"];
/// Of this crate, only what the others re-export is.
const SHARED: &str = "tower_admission";

fn main() -> Result<()> {
    let [_, json, out] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: list-api JSON_DIR OUT_DIR".into());
    };
    let (json, out) = (Path::new(json), Path::new(out));
    let json_of = |name: &str| json.join(name).with_extension("json");
    let read = |name| -> Result<Crate> { Ok(serde_json::from_slice(&fs::read(json_of(name))?)?) };

    let mut reexported = HashSet::new();
    for name in WHOLE {
        let krate = read(name)?;
        reexported.extend(taken_from_shared(&krate));
        list(name, &krate, &json_of(name), out)?;
    }
    let (part, part_json) = (only(read(SHARED)?, &reexported), out.join("reexported.json"));
    fs::write(&part_json, serde_json::to_vec(&part)?)?;
    list(SHARED, &part, &part_json, out)
}

/// The names that `krate` re-exports from the shared crate's root.
fn taken_from_shared(krate: &Crate) -> Vec<String> {
    let name = |inner: &ItemEnum| {
        let ItemEnum::Use(import) = inner else { return None };
        Some(import.source.strip_prefix(SHARED)?.split("::").nth(1)?.to_owned())
    };
    krate.index.values().filter_map(|item| name(&item.inner)).collect()
}

/// Cuts the root of `krate` down to `names`.
fn only(mut krate: Crate, names: &HashSet<String>) -> Crate {
    let mut root = krate.index[&krate.root].clone();
    if let ItemEnum::Module(module) = &mut root.inner {
        module.items.retain(|id| match &krate.index[id].inner {
            ItemEnum::Use(import) => names.contains(&import.name),
            _ => krate.index[id].name.as_ref().is_some_and(|name| names.contains(name)),
        });
    }
    krate.index.insert(krate.root, root);
    krate
}

fn list(name: &str, krate: &Crate, json: &Path, out: &Path) -> Result<()> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let lines = api.items().map(|item| describe(item, krate)).filter(|line| is_promise(line));
    let text: String = lines.map(|line| without_modules(&line) + "\n").collect();
    Ok(fs::write(out.join(name.replace('_', "-")).with_extension("txt"), text)?)
}

/// An item's line, with the defaults of its type parameters, which `public_api` leaves out, and
/// without the private field of a newtype, which it shows.
fn describe(item: &PublicItem, krate: &Crate) -> String {
    let mut line = item.to_string();
    let parameters = match &krate.index[&item.id()].inner {
        ItemEnum::Struct(inner) => &inner.generics.params,
        ItemEnum::Enum(inner) => &inner.generics.params,
        _ => return line,
    };
    line = line.replace("(_)", "");
    for GenericParamDef { name, kind } in parameters {
        if let GenericParamDefKind::Type { default: Some(default), .. } = kind {
            let default = match default {
                Type::ResolvedPath(path) => krate.paths[&path.id].path.join("::"),
                other => format!("{other:?}"),
            };
            line += &format!(" [{name} = {default}]");
        }
    }
    line
}

/// Nobody can rely on the lack of an auto trait, or on one that stable Rust cannot name.
fn is_promise(line: &str) -> bool {
    let unreliable = [" !core::", "marker::Freeze for ", "marker::UnsafeUnpin for "];
    !unreliable.iter().any(|text| line.contains(text))
}

/// Rustdoc names another crate's type by the module that defines it. Ours are private, and moving a
/// type between them must not look like a change.
fn without_modules(line: &str) -> String {
    let is_in_path = |c: char| c.is_alphanumeric() || "_:".contains(c);
    let shorten = |word: &str| {
        let parts: Vec<&str> = word.split("::").collect();
        let is_ours = WHOLE.contains(&parts[0]) || parts[0] == SHARED;
        match parts.iter().position(|part| part.starts_with(char::is_uppercase)) {
            Some(name) if is_ours => format!("{}::{}", parts[0], parts[name..].join("::")),
            _ => word.to_owned(),
        }
    };
    line.split_inclusive(|c| !is_in_path(c)).map(shorten).collect()
}
