//! Checks on every Markdown file in the repository.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};
use walkdir::WalkDir;

#[derive(Default)]
struct Page {
    links: Vec<String>,
    anchors: Vec<String>,
    /// What follows the backticks of each code block.
    languages: Vec<String>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let text = fs::read_to_string(path).unwrap();
        let (mut page, mut heading, mut uses) = (Self::default(), String::new(), HashMap::new());
        for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) => {
                    page.languages.push(language.into_string());
                }
                Event::Start(Tag::Heading { .. }) => heading.clear(),
                Event::Text(text) | Event::Code(text) => heading.push_str(&text),
                Event::End(TagEnd::Heading(_)) => {
                    let anchor = anchor(&heading);
                    let earlier = *uses.entry(anchor.clone()).and_modify(|n| *n += 1).or_insert(0);
                    let suffix = if earlier == 0 { String::new() } else { format!("-{earlier}") };
                    page.anchors.push(anchor + &suffix);
                }
                _ => {}
            }
        }
        page
    }
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let dropped = |c: char| !c.is_alphanumeric() && !"-_ ".contains(c);
    heading.to_lowercase().replace(dropped, "").replace(' ', "-")
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

fn markdown_files() -> Vec<PathBuf> {
    let files: Vec<PathBuf> = WalkDir::new(root())
        .into_iter()
        .filter_entry(|entry| entry.file_name() != "target" && entry.file_name() != ".git")
        .map(|entry| entry.unwrap().into_path())
        .filter(|path| is_markdown(path))
        .collect();
    assert!(files.contains(&root().join("README.md")));
    files
}

fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "md")
}

fn resolves(from: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { from.to_owned() } else { from.parent().unwrap().join(file) };
    let has_anchor = || Page::read(&target).anchors.iter().any(|known| known == anchor);
    target.exists() && (anchor.is_empty() || !is_markdown(&target) || has_anchor())
}

#[test]
fn relative_links_resolve() {
    let mut broken = Vec::new();
    for path in markdown_files() {
        let relative = Page::read(&path).links.into_iter().filter(|link| !link.contains(':'));
        let dead = relative.filter(|link| !resolves(&path, link));
        broken.extend(dead.map(|link| format!("{}: {link}", path.display())));
    }
    assert!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
}

#[test]
fn no_rust_snippet_escapes_the_compiler() {
    for path in markdown_files() {
        let (directory, page) = (path.parent().unwrap(), path.display());
        let is_crate_front_page = path.ends_with("README.md")
            && fs::read_to_string(directory.join("src/lib.rs"))
                .is_ok_and(|code| code.contains(r#"include_str!("../README.md")"#));
        let is_compiled = is_crate_front_page
            || directory == root().join("docs")
            || ["README.md", "CONTRIBUTING.md"].iter().any(|name| path == root().join(name));
        for language in Page::read(&path).languages {
            assert!(!language.contains("ignore"), "{page}: write `no_run` in place of `ignore`");
            assert!(language != "rs", "{page}: write `rust` in place of `rs`");
            assert!(
                is_compiled || !language.starts_with("rust"),
                "{page}: nothing compiles its Rust; move the page to docs/"
            );
        }
    }
}
