//! Makes each page of the manual the documentation of a module, so that rustdoc tests its snippets.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    // Cargo runs this in the package's directory.
    println!("cargo::rerun-if-changed=../../docs");
    let mut pages = vec!["README.md".to_owned(), "CONTRIBUTING.md".to_owned()];
    for entry in fs::read_dir("../../docs")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".md") {
            pages.push(format!("docs/{name}"));
        }
    }

    let mut modules = String::new();
    for page in pages {
        let module = page.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let path = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/../../", {page:?})"#);
        writeln!(modules, "#[doc = include_str!({path})] mod {module} {{}}")?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("pages.rs"), modules)?)
}
