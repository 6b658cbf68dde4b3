# PIPELINE DEFINITION
# Name: lorimer-synthesize
# Description: Rewrite tasks to sit at the edge of what a model can do.
# Inputs:
#    engine_gpus: int [Default: 0.0]
#    harnesses: str [Default: 'default']
#    image: str
#    model: str [Default: 'HuggingFaceTB/SmolLM2-135M-Instruct']
#    run: str [Default: 'new']
#    settings: str [Default: 'none']
#    tasks: str [Default: 'builtin']
#    workers: int [Default: 1.0]
# Outputs:
#    location: str
#    metrics: system.Metrics
#    tasks: system.Dataset
components:
  comp-curriculum:
    executorLabel: exec-curriculum
    inputDefinitions:
      parameters:
        round:
          description: The round, from 1.
          parameterType: NUMBER_INTEGER
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
  comp-prepare:
    executorLabel: exec-prepare
    inputDefinitions:
      artifacts:
        base_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          isOptional: true
      parameters:
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        tasks:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
  comp-probe:
    executorLabel: exec-probe
    inputDefinitions:
      parameters:
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
  comp-publish:
    executorLabel: exec-publish
    inputDefinitions:
      artifacts:
        base_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          isOptional: true
        tasks:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          isOptional: true
      parameters:
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        product:
          parameterType: STRING
        promoted:
          parameterType: BOOLEAN
  comp-start:
    executorLabel: exec-start
    inputDefinitions:
      parameters:
        engine_gpus:
          defaultValue: 0.0
          description: GPUs for each model server. With any, it is vLLM.
          isOptional: true
          parameterType: NUMBER_INTEGER
        goal:
          defaultValue: train
          description: train, evaluate or synthesize.
          isOptional: true
          parameterType: STRING
        harnesses:
          defaultValue: default
          description: Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The
            default is 18 white-box ones.
          isOptional: true
          parameterType: STRING
        held_out_harnesses:
          defaultValue: default
          description: Harnesses only to evaluate in, or none. The default is 18 other
            white-box ones.
          isOptional: true
          parameterType: STRING
        model:
          defaultValue: HuggingFaceTB/SmolLM2-135M-Instruct
          description: A Hugging Face name, or s3://bucket/folder.
          isOptional: true
          parameterType: STRING
        rounds:
          defaultValue: 2.0
          description: How many times to rewrite tasks, train and evaluate.
          isOptional: true
          parameterType: NUMBER_INTEGER
        run:
          defaultValue: new
          description: new, for a run under LORIMER_STORE, or s3://bucket/folder to
            resume one.
          isOptional: true
          parameterType: STRING
        series:
          defaultValue: none
          description: Runs with the same series name continue from one another. Set
            it for a schedule.
          isOptional: true
          parameterType: STRING
        settings:
          defaultValue: none
          description: 'Any other config keys, separated by spaces: train.steps=10
            episode.max_turns=6'
          isOptional: true
          parameterType: STRING
        tasks:
          defaultValue: builtin
          description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
          isOptional: true
          parameterType: STRING
        train_gpus:
          defaultValue: 0.0
          description: GPUs for each of the trainer's pods.
          isOptional: true
          parameterType: NUMBER_INTEGER
        workers:
          defaultValue: 1.0
          description: How many pods share a stage's episodes.
          isOptional: true
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      artifacts:
        base_model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
      parameters:
        location:
          parameterType: STRING
        round_numbers:
          parameterType: LIST
        worker_numbers:
          parameterType: LIST
  comp-synthesis:
    executorLabel: exec-synthesis
    inputDefinitions:
      parameters:
        round:
          description: The round, from 1.
          parameterType: NUMBER_INTEGER
        run:
          description: Where the run is stored, as `start` gave it.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        tasks:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-curriculum:
      container:
        args:
        - stage
        - curriculum
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --round={{$.inputs.parameters['round']}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 1.073741824
          resourceCpuRequest: 100m
          resourceMemoryRequest: 1Gi
    exec-prepare:
      container:
        args:
        - stage
        - prepare
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --output=tasks={{$.outputs.artifacts['tasks'].path}}
        - --kubeflow-input={{$}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 1.0
          memoryRequest: 2.147483648
          resourceCpuRequest: '1'
          resourceMemoryRequest: 2Gi
    exec-probe:
      container:
        args:
        - stage
        - probe
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 1.0
          memoryRequest: 2.147483648
          resourceCpuRequest: '1'
          resourceMemoryRequest: 2Gi
    exec-publish:
      container:
        args:
        - stage
        - publish
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --output=report={{$.outputs.artifacts['report'].path}}
        - --output=metrics={{$.outputs.artifacts['metrics'].path}}
        - --output=product={{$.outputs.parameters['product'].output_file}}
        - --output=model={{$.outputs.artifacts['model'].path}}
        - --output=promoted={{$.outputs.parameters['promoted'].output_file}}
        - --kubeflow-input={{$}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 1.073741824
          resourceCpuRequest: 100m
          resourceMemoryRequest: 1Gi
    exec-start:
      container:
        args:
        - stage
        - start
        - --retries=2
        - --goal={{$.inputs.parameters['goal']}}
        - --field=model={{$.inputs.parameters['model']}}
        - --field=tasks={{$.inputs.parameters['tasks']}}
        - --field=rounds={{$.inputs.parameters['rounds']}}
        - --field=harness.train={{$.inputs.parameters['harnesses']}}
        - --field=harness.held_out={{$.inputs.parameters['held_out_harnesses']}}
        - --field=train.gpus={{$.inputs.parameters['train_gpus']}}
        - --field=engine.gpus={{$.inputs.parameters['engine_gpus']}}
        - --field=cluster.workers={{$.inputs.parameters['workers']}}
        - --field=series={{$.inputs.parameters['series']}}
        - --settings={{$.inputs.parameters['settings']}}
        - --run={{$.inputs.parameters['run']}}
        - --output=location={{$.outputs.parameters['location'].output_file}}
        - --output=round_numbers={{$.outputs.parameters['round_numbers'].output_file}}
        - --output=worker_numbers={{$.outputs.parameters['worker_numbers'].output_file}}
        - --output=base_model={{$.outputs.artifacts['base_model'].path}}
        - --kubeflow-input={{$}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 1.073741824
          resourceCpuRequest: 100m
          resourceMemoryRequest: 1Gi
    exec-synthesis:
      container:
        args:
        - stage
        - synthesis
        - --retries=2
        - --run={{$.inputs.parameters['run']}}
        - --round={{$.inputs.parameters['round']}}
        - --output=tasks={{$.outputs.artifacts['tasks'].path}}
        - --kubeflow-input={{$}}
        command:
        - lorimer
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 1.0
          memoryRequest: 2.147483648
          resourceCpuRequest: '1'
          resourceMemoryRequest: 2Gi
pipelineInfo:
  description: Rewrite tasks to sit at the edge of what a model can do.
  name: lorimer-synthesize
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: publish
        tasks:
          artifactSelectors:
          - outputArtifactKey: tasks
            producerSubtask: synthesis
      parameters:
        location:
          valueFromParameter:
            outputParameterKey: product
            producerSubtask: publish
    tasks:
      curriculum:
        cachingOptions: {}
        componentRef:
          name: comp-curriculum
        dependentTasks:
        - probe
        - start
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            round:
              runtimeValue:
                constant: 1.0
            run:
              taskOutputParameter:
                outputParameterKey: location
                producerTask: start
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: curriculum
      prepare:
        cachingOptions: {}
        componentRef:
          name: comp-prepare
        dependentTasks:
        - start
        inputs:
          artifacts:
            base_model:
              taskOutputArtifact:
                outputArtifactKey: base_model
                producerTask: start
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            run:
              taskOutputParameter:
                outputParameterKey: location
                producerTask: start
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: prepare
      probe:
        cachingOptions: {}
        componentRef:
          name: comp-probe
        dependentTasks:
        - prepare
        - start
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            run:
              taskOutputParameter:
                outputParameterKey: location
                producerTask: start
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: probe
      publish:
        cachingOptions: {}
        componentRef:
          name: comp-publish
        dependentTasks:
        - start
        - synthesis
        inputs:
          artifacts:
            base_model:
              taskOutputArtifact:
                outputArtifactKey: base_model
                producerTask: start
            tasks:
              taskOutputArtifact:
                outputArtifactKey: tasks
                producerTask: synthesis
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            run:
              taskOutputParameter:
                outputParameterKey: location
                producerTask: start
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: publish
      start:
        cachingOptions: {}
        componentRef:
          name: comp-start
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            engine_gpus:
              componentInputParameter: engine_gpus
            goal:
              runtimeValue:
                constant: synthesize
            harnesses:
              componentInputParameter: harnesses
            held_out_harnesses:
              runtimeValue:
                constant: default
            model:
              componentInputParameter: model
            pipelinechannel--image:
              componentInputParameter: image
            rounds:
              runtimeValue:
                constant: 2.0
            run:
              componentInputParameter: run
            series:
              runtimeValue:
                constant: none
            settings:
              componentInputParameter: settings
            tasks:
              componentInputParameter: tasks
            train_gpus:
              runtimeValue:
                constant: 0.0
            workers:
              componentInputParameter: workers
        taskInfo:
          name: start
      synthesis:
        cachingOptions: {}
        componentRef:
          name: comp-synthesis
        dependentTasks:
        - curriculum
        - start
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            round:
              runtimeValue:
                constant: 1.0
            run:
              taskOutputParameter:
                outputParameterKey: location
                producerTask: start
        retryPolicy:
          backoffDuration: 10s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 2
        taskInfo:
          name: synthesis
  inputDefinitions:
    parameters:
      engine_gpus:
        defaultValue: 0.0
        description: GPUs for each model server. With any, it is vLLM.
        isOptional: true
        parameterType: NUMBER_INTEGER
      harnesses:
        defaultValue: default
        description: Harnesses to train in, like claude-code,codex,S0T1O2C0W1. The
          default is 18 white-box ones.
        isOptional: true
        parameterType: STRING
      image:
        description: The CPU stage image that `make images` pushed, like registry.example.com/team/lorimer:TAG.
        parameterType: STRING
      model:
        defaultValue: HuggingFaceTB/SmolLM2-135M-Instruct
        description: A Hugging Face name, or s3://bucket/folder.
        isOptional: true
        parameterType: STRING
      run:
        defaultValue: new
        description: new, for a run under LORIMER_STORE, or s3://bucket/folder to
          resume one.
        isOptional: true
        parameterType: STRING
      settings:
        defaultValue: none
        description: 'Any other config keys, separated by spaces: train.steps=10 episode.max_turns=6'
        isOptional: true
        parameterType: STRING
      tasks:
        defaultValue: builtin
        description: builtin, s3://bucket/folder, or a git repository as URL#REF:FOLDER.
        isOptional: true
        parameterType: STRING
      workers:
        defaultValue: 1.0
        description: How many pods share a stage's episodes.
        isOptional: true
        parameterType: NUMBER_INTEGER
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
      tasks:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
    parameters:
      location:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-curriculum:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
        exec-prepare:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
        exec-probe:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
        exec-publish:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
        exec-start:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
        exec-synthesis:
          configMapAsVolume:
          - configMapName: lorimer-settings
            configMapNameParameter:
              runtimeValue:
                constant: lorimer-settings
            mountPath: /etc/lorimer/settings
            optional: true
          fieldPathAsEnv:
          - fieldPath: metadata.name
            name: LORIMER_POD
          - fieldPath: status.podIP
            name: LORIMER_POD_IP
          podMetadata:
            annotations:
              cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
              karpenter.sh/do-not-disrupt: 'true'
              prometheus.io/port: '24690'
              prometheus.io/scrape: 'true'
            labels:
              app.kubernetes.io/component: stage
              app.kubernetes.io/name: lorimer
              sidecar.istio.io/inject: 'false'
          secretAsVolume:
          - mountPath: /etc/lorimer/credentials
            optional: true
            secretName: lorimer-credentials
            secretNameParameter:
              runtimeValue:
                constant: lorimer-credentials
