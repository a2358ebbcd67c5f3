apiVersion: v2
name: turnguard
description: Stops prompt injection through tool output, for the pods that have the label turnguard/agent
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
