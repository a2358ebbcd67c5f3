//! The certificate authority that one agent trusts, and no other process.

use std::sync::Arc;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Authority {
    name: String,
    /// PKCS #8.
    key: Vec<u8>,
    /// PEM.
    pub certificate: String,
}

#[expect(
    deprecated,
    reason = "the gateway links ring already, and a second library would only add post-quantum key exchange"
)]
pub fn cryptography() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn named(name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = rcgen::DistinguishedName::new();
    // X.509 allows no longer name.
    params.distinguished_name.push(DnType::CommonName, &name[..name.floor_char_boundary(64)]);
    Ok(params)
}

fn of_authority(name: &str) -> Result<CertificateParams> {
    let mut params = named(name, Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

impl Authority {
    pub fn new(agent: &str) -> Result<Self> {
        let (name, key) = (format!("turnguard for {agent}"), KeyPair::generate()?);
        let certificate = Self::pem(of_authority(&name)?.self_signed(&key)?.der());
        Ok(Self { name, key: key.serialize_der(), certificate })
    }

    pub fn pem(certificate: &[u8]) -> String {
        let lines = String::from_iter(certificate.chunks(48).map(|it| STANDARD.encode(it) + "\n"));
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    }

    /// What the proxy answers with in this host's place.
    pub fn server_for(&self, host: &str) -> Result<ServerConfig> {
        let mut hosts = vec![host.trim_matches(['[', ']']).to_owned()];
        if host == "localhost" {
            hosts.extend(["127.0.0.1".into(), "::1".into()]);
        }
        let mut params = named(host, hosts)?;
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let issuer = Issuer::new(of_authority(&self.name)?, KeyPair::try_from(&*self.key)?);
        let key = KeyPair::generate()?;
        let chain = vec![params.signed_by(&key, &issuer)?.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config)
    }
}
