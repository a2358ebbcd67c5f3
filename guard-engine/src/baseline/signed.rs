//! Signatures on baseline files, and what a host takes from one.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Baselines, Version, parse};
use crate::reflection::{PublicKey, Purpose, SecretKey};

/// The content of `FILE.sig`.
#[derive(Serialize, Deserialize)]
struct SignatureFile {
    version: Version,
    key: PublicKey,
    signature: String,
}

/// A file as an operator imports it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BaselineImport {
    pub text: String,
    pub signature: Option<String>,
    /// Only this agent of the file.
    pub only: Option<String>,
    /// The name that its one agent gets.
    pub renamed: Option<String>,
}

/// Git, editors and YAML change these, and they mean nothing.
fn signed_text(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").trim_end().to_owned()
}

/// Returns the content of `FILE.sig`.
pub fn sign(text: &str, key: &SecretKey) -> Result<String> {
    parse(text)?;
    let signature = key.sign(Purpose::Baseline, &signed_text(text));
    Ok(serde_json::to_string(&SignatureFile { version: Version, key: key.public(), signature })?
        + "\n")
}

impl BaselineImport {
    /// With any `trusted` key, the file needs the signature of one.
    pub fn open(&self, trusted: &[PublicKey]) -> Result<Baselines> {
        if !trusted.is_empty() {
            let fix = "fix: run `turnguard baseline sign FILE --key SECRET_KEY_FILE` with a key in `baseline_keys`, and keep FILE.sig beside the file";
            self.check(trusted).map_err(|error| {
                anyhow::anyhow!("this host takes only signed baselines, and {error}\n  {fix}")
            })?;
        }
        let mut baselines = parse(&self.text)?;
        baselines.retain(|name, _| self.only.as_ref().is_none_or(|only| only == name));
        ensure!(
            !baselines.is_empty(),
            "it has no such agent\n  fix: check the file and the agent's name"
        );
        let Some(name) = &self.renamed else { return Ok(baselines) };
        ensure!(
            baselines.len() == 1,
            "it has {} agents\n  fix: choose one with --agent",
            baselines.len()
        );
        Ok(baselines.into_values().map(|it| (name.clone(), it)).collect())
    }

    fn check(&self, trusted: &[PublicKey]) -> Result<()> {
        let file = self.signature.as_deref().context("this one has no signature")?;
        let SignatureFile { key, signature, .. } =
            serde_json::from_str(&signed_text(file)).context("its signature cannot be read")?;
        ensure!(trusted.contains(&key), "its key, {key}, is not trusted");
        ensure!(
            key.signed(Purpose::Baseline, &signed_text(&self.text), &signature),
            "this one has changed since it was signed"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "version = 1\n[agents.a]\n[agents.b]\n";

    #[test]
    fn a_host_with_keys_takes_only_what_one_of_them_signed_however_it_was_saved() {
        let [own, other] = [1, 2].map(|seed| SecretKey::from_seed([seed; 32]));
        let open = |text: &str, key: Option<&SecretKey>| {
            let signature = key.map(|it| sign(TEXT, it).unwrap());
            let import = BaselineImport { text: text.into(), signature, ..Default::default() };
            assert!(import.open(&[]).is_ok());
            import.open(&[own.public()]).map(|it| it.len()).map_err(|it| it.to_string())
        };
        assert_eq!(open(&format!("\u{feff}{}\r\n", TEXT.replace('\n', "\r\n")), Some(&own)), Ok(2));
        for (text, key, cause) in [
            (TEXT, None, "no signature"),
            (TEXT, Some(&other), "not trusted"),
            (&TEXT.replace(".b", ".c"), Some(&own), "has changed"),
        ] {
            assert!(open(text, key).unwrap_err().contains(cause), "{cause}");
        }
    }

    #[test]
    fn only_one_agent_can_be_renamed() {
        let open = |only: Option<&str>| {
            let (only, renamed) = (only.map(Into::into), Some("c".into()));
            BaselineImport { text: TEXT.into(), signature: None, only, renamed }
                .open(&[])
                .map(|it| String::from_iter(it.into_keys()))
                .ok()
        };
        assert_eq!([open(Some("a")), open(None), open(Some("x"))], [Some("c".into()), None, None]);
    }
}
