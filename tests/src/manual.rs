//! The manual's code blocks, as tests take them.

/// The fenced blocks of one language, in order.
pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Every `sh` block as one script for `bash -eu`. It traces its commands, and answers yes to a
/// question. A line that ends in `# Permission denied` must fail with those words.
pub fn script(page: &str) -> String {
    let lines = blocks(page, "sh").into_iter().flat_map(str::lines);
    let lines = lines.map(|line| match line.strip_suffix("# Permission denied") {
        Some(command) => format!("denied {command}\n"),
        None => format!("{line}\n"),
    });
    let lines: String = lines.collect();
    assert!(!lines.is_empty(), "the page has no commands");
    format!("{DENIED}\nset -x\n{{\n{lines}}} <<<yes\n")
}

const DENIED: &str = r#"denied() {
    local said
    if said=$("$@" 2>&1); then return 1; fi
    [[ $said == *'Permission denied'* ]]
}"#;
