//! What a request's headers mean for its method, and where a secret goes into them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// A header that authenticates has one of these in its name.
const AUTHENTICATING: [&str; 9] = [
    "auth",
    "cookie",
    "credential",
    "key",
    "passw",
    "secret",
    "session",
    "token",
    "websocket-protocol",
];
/// Servers store these or show them, whatever else their name says.
const NEVER_SECRET: [&str; 4] = ["authorit", "encryption", "idempoten", "meta-"];

/// The header's value with the secret in its placeholder's place, if it has that, plainly or in Basic authentication.
/// `name` is in lower case.
pub fn fill_in(name: &str, value: &str, placeholder: &str, secret: &str) -> Option<String> {
    let has_one = |parts: &[&str]| parts.iter().any(|it| name.contains(it));
    if !has_one(&AUTHENTICATING) || has_one(&NEVER_SECRET) {
        return None;
    }
    let filled = |text: &str| text.contains(placeholder).then(|| text.replace(placeholder, secret));
    filled(value).or_else(|| {
        let (scheme, encoded) =
            value.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
        let pair = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
        Some(format!("{scheme} {}", STANDARD.encode(filled(&pair)?)))
    })
}

/// The method as a rule names it. A request that asks to count as another method is judged as both together, and one that
/// leaves HTTP, as for a WebSocket, is no plain `GET`.
pub fn effective_method<'a>(
    method: &str,
    headers: impl Iterator<Item = (&'a str, &'a [u8])>,
) -> String {
    let mut all = method.to_owned();
    for (name, value) in headers {
        match &*name.replace('_', "-") {
            "upgrade" => all.push_str("+UPGRADE"),
            "x-http-method-override" | "x-http-method" | "x-method-override" => {
                all.push('+');
                all.extend(
                    value
                        .iter()
                        .filter(|it| it.is_ascii_alphabetic())
                        .take(16)
                        .map(|&it| char::from(it)),
                );
            }
            _ => {}
        }
    }
    all.to_ascii_uppercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_goes_where_its_placeholder_is_but_not_into_what_servers_show() {
        let fill = |name, value: &str| fill_in(name, value, "HERE", "s3cret");
        let basic = |pair| format!("basic {}", STANDARD.encode(pair));
        assert_eq!(fill("x-api-key", "Bearer HERE").unwrap(), "Bearer s3cret");
        assert_eq!(fill("authorization", &basic("git:HERE")), Some(basic("git:s3cret")));
        assert_eq!(fill("authorization", &basic("a:b")), None);
        for name in ["user-agent", "x-amz-meta-token", "idempotency-key", "dropbox-api-arg"] {
            assert_eq!(fill(name, "HERE"), None, "{name}");
        }
    }

    #[test]
    fn an_override_or_an_upgrade_is_part_of_the_method() {
        let with =
            |name, value: &str| effective_method("GET", [(name, value.as_bytes())].into_iter());
        let all = [
            with("x_http_method_override", " delete"),
            with("upgrade", "websocket"),
            with("accept", "a"),
        ];
        assert_eq!(all, ["GET+DELETE", "GET+UPGRADE", "GET"]);
    }
}
