apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  annotations:
    workflows.argoproj.io/description: Score a model on tasks, under any harnesses.
  name: lorimer-evaluate
spec:
  arguments:
    parameters:
    - description: A Hugging Face name, or s3://bucket/folder.
      name: model
      value: HuggingFaceTB/SmolLM2-135M-Instruct
    - description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
      name: tasks
      value: builtin
    - description: Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The default is 18 white-box ones.
      name: harnesses
      value: default
    - description: GPUs for each model server. With any, it is vLLM.
      name: engine_gpus
      value: '0'
    - description: How many pods share a stage's episodes.
      name: workers
      value: '1'
    - description: 'Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6'
      name: settings
      value: none
    - description: new, for a run under LORIMER_STORE, or s3://bucket/folder to resume one.
      name: run
      value: new
    - description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
      name: image
  entrypoint: main
  podGC:
    deleteDelayDuration: 24h
    strategy: OnWorkflowSuccess
  serviceAccountName: lorimer
  templates:
  - name: main
    steps:
    - - arguments:
          parameters:
          - name: goal
            value: evaluate
          - name: model
            value: '{{workflow.parameters.model}}'
          - name: tasks
            value: '{{workflow.parameters.tasks}}'
          - name: harnesses
            value: '{{workflow.parameters.harnesses}}'
          - name: engine_gpus
            value: '{{workflow.parameters.engine_gpus}}'
          - name: workers
            value: '{{workflow.parameters.workers}}'
          - name: settings
            value: '{{workflow.parameters.settings}}'
          - name: run
            value: '{{workflow.parameters.run}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: start
        template: start
    - - arguments:
          artifacts:
          - from: '{{steps.start.outputs.artifacts.base_model}}'
            name: base_model
          parameters:
          - name: run
            value: '{{steps.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: prepare
        template: prepare
    - - arguments:
          artifacts:
          - from: '{{steps.prepare.outputs.artifacts.tasks}}'
            name: tasks
          - from: '{{steps.start.outputs.artifacts.base_model}}'
            name: base_model
          parameters:
          - name: run
            value: '{{steps.start.outputs.parameters.location}}'
          - name: image
            value: '{{workflow.parameters.image}}'
        name: publish
        template: publish
  - container:
      args:
      - stage
      - start
      - --retries=2
      - --goal={{inputs.parameters.goal}}
      - --field=model={{inputs.parameters.model}}
      - --field=tasks={{inputs.parameters.tasks}}
      - --field=rounds={{inputs.parameters.rounds}}
      - --field=harness.train={{inputs.parameters.harnesses}}
      - --field=harness.held_out={{inputs.parameters.held_out_harnesses}}
      - --field=train.gpus={{inputs.parameters.train_gpus}}
      - --field=engine.gpus={{inputs.parameters.engine_gpus}}
      - --field=cluster.workers={{inputs.parameters.workers}}
      - --field=series={{inputs.parameters.series}}
      - --settings={{inputs.parameters.settings}}
      - --run={{inputs.parameters.run}}
      - --output=location=/tmp/outputs/location
      - --output=round_numbers=/tmp/outputs/round_numbers
      - --output=worker_numbers=/tmp/outputs/worker_numbers
      - --output=base_model=/tmp/outputs/base_model.json
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 100m
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      parameters:
      - default: train
        description: train, evaluate or synthesize.
        name: goal
      - default: HuggingFaceTB/SmolLM2-135M-Instruct
        description: A Hugging Face name, or s3://bucket/folder.
        name: model
      - default: builtin
        description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
        name: tasks
      - default: '2'
        description: How many times to rewrite tasks, train and evaluate.
        name: rounds
      - default: default
        description: Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The default is 18 white-box ones.
        name: harnesses
      - default: default
        description: Harnesses only to evaluate in, or none. The default is 18 other white-box ones.
        name: held_out_harnesses
      - default: '0'
        description: GPUs for each of the trainer's pods.
        name: train_gpus
      - default: '0'
        description: GPUs for each model server. With any, it is vLLM.
        name: engine_gpus
      - default: '1'
        description: How many pods share a stage's episodes.
        name: workers
      - default: none
        description: Runs with the same series name continue from one another. Set it for a schedule.
        name: series
      - default: none
        description: 'Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6'
        name: settings
      - default: new
        description: new, for a run under LORIMER_STORE, or s3://bucket/folder to resume one.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Check the settings, the store, MLflow and the cluster, and open the run.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: start
    outputs:
      artifacts:
      - archive:
          none: {}
        name: base_model
        path: /tmp/outputs/base_model.json
      parameters:
      - name: location
        valueFrom:
          path: /tmp/outputs/location
      - name: round_numbers
        valueFrom:
          path: /tmp/outputs/round_numbers
      - name: worker_numbers
        valueFrom:
          path: /tmp/outputs/worker_numbers
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - prepare
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --output=tasks=/tmp/outputs/tasks.json
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: '1'
          memory: 2Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      artifacts:
      - name: base_model
        optional: true
        path: /tmp/inputs/base_model
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Put the tasks through the gate, hold some out, and score the base model.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: prepare
    outputs:
      artifacts:
      - archive:
          none: {}
        name: tasks
        path: /tmp/outputs/tasks.json
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  - container:
      args:
      - stage
      - publish
      - --retries=2
      - --run={{inputs.parameters.run}}
      - --output=report=/tmp/outputs/report.html
      - --output=metrics=/tmp/outputs/metrics
      - --output=product=/tmp/outputs/product
      - --output=model=/tmp/outputs/model.json
      - --output=promoted=/tmp/outputs/promoted
      command:
      - lorimer
      env:
      - name: LORIMER_POD
        valueFrom:
          fieldRef:
            fieldPath: metadata.name
      - name: LORIMER_POD_IP
        valueFrom:
          fieldRef:
            fieldPath: status.podIP
      image: '{{inputs.parameters.image}}'
      resources:
        requests:
          cpu: 100m
          memory: 1Gi
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop:
          - ALL
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      volumeMounts:
      - mountPath: /etc/lorimer/credentials
        name: lorimer-credentials
        readOnly: true
      - mountPath: /etc/lorimer/settings
        name: lorimer-settings
        readOnly: true
    inputs:
      artifacts:
      - name: tasks
        optional: true
        path: /tmp/inputs/tasks
      - name: base_model
        optional: true
        path: /tmp/inputs/base_model
      parameters:
      - description: Where the run is stored, as `start` gave it.
        name: run
      - default: lorimer:0.1.0
        name: image
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        description: Write the model, the summary and the report, and register the model in MLflow.
        karpenter.sh/do-not-disrupt: 'true'
        prometheus.io/port: '24690'
        prometheus.io/scrape: 'true'
      labels:
        app.kubernetes.io/component: stage
        app.kubernetes.io/name: lorimer
        sidecar.istio.io/inject: 'false'
    name: publish
    outputs:
      artifacts:
      - archive:
          none: {}
        name: report
        path: /tmp/outputs/report.html
      - archive:
          none: {}
        name: model
        path: /tmp/outputs/model.json
      parameters:
      - globalName: metrics
        name: metrics
        valueFrom:
          path: /tmp/outputs/metrics
      - globalName: location
        name: product
        valueFrom:
          path: /tmp/outputs/product
      - name: promoted
        valueFrom:
          path: /tmp/outputs/promoted
    retryStrategy:
      expression: asInt(lastRetry.exitCode) not in [1, 2]
      limit: '10'
      retryPolicy: Always
    volumes:
    - name: lorimer-credentials
      secret:
        optional: true
        secretName: lorimer-credentials
    - configMap:
        name: lorimer-settings
        optional: true
      name: lorimer-settings
  ttlStrategy:
    secondsAfterCompletion: 2592000
    secondsAfterFailure: 2592000
    secondsAfterSuccess: 2592000
