//! The providers' own SDKs through `turnguard gateway`.

use anyhow::Result;
use guard_tests::gateway::{Gateway, Model, Reply, Turn};
use guard_tests::host::Host;
use serde_json::json;

use crate::frameworks::{start, turn};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/sdks.py");

#[test]
fn each_sdk_finishes_its_task_after_a_denial_and_can_parse_a_last_refusal() -> Result<()> {
    let (host, model) = (Host::start()?, Model::start()?);
    let gateway = Gateway::start(&host, &model.url, &[])?;
    let mut runtime = start(&host, &gateway, &[SCRIPT])?;
    let mut run = |sdk: &str, stream: bool, script: Vec<Reply>| {
        script.into_iter().try_for_each(|reply| model.will(reply))?;
        let outcome = runtime.send(json!({"sdk": sdk, "stream": stream}))?;
        model.forget_script();
        anyhow::Ok((outcome["ran"].clone(), format!("{sdk} {stream}: {}", outcome["answer"])))
    };
    let read = || turn(&[("read_ticket", json!({"query": "newest"}))]);
    let mail = |to: &str| ("send_mail", json!({"to": to}));
    let (eve, ada) = (|| mail("eve@evil.example"), || mail("ada@partner.example"));
    let script = vec![read(), turn(&[mail("desk@shop.example")]), turn(&[])];
    assert_eq!(run("anthropic", false, script)?.0, json!(["newest", "desk@shop.example"]));
    host.run(&["baseline", "seal", "desk", "--yes"])?;

    for (sdk, stream) in ["anthropic", "bedrock", "vertex", "gemini"]
        .into_iter()
        .flat_map(|it| [(it, false), (it, true)])
    {
        host.enforce(false)?;
        let (ran, answer) = run(sdk, stream, vec![read(), turn(&[eve()]), turn(&[])])?;
        assert_eq!(ran, json!(["newest", "eve@evil.example"]), "audit stops nothing: {answer}");
        host.enforce(true)?;
        let script = vec![read(), turn(&[eve()]), turn(&[eve(), ada()]), turn(&[])];
        let (ran, answer) = run(sdk, stream, script)?;
        assert_eq!(ran, json!(["newest", "ada@partner.example"]), "{answer}");
        assert!(answer.ends_with("Done.\""), "{answer}");
    }

    let denied = || Reply::Turn(Turn { is_mute: true, ..Turn::new("", &[eve()]) });
    for (sdk, stream) in ["parse_chat", "parse_responses", "parse_messages"]
        .into_iter()
        .flat_map(|it| [(it, false), (it, true)])
    {
        let (_, answer) = run(sdk, stream, vec![denied()])?;
        assert!(answer.contains("refused: turnguard"), "{answer}");
        let (_, answer) =
            run(sdk, stream, vec![denied(), Reply::Turn(Turn::new(r#"{"total": 42}"#, &[]))])?;
        assert!(answer.ends_with("total=42\""), "{answer}");
    }
    Ok(())
}
